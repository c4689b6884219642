// The C ABI. All but the GEMMs come whole from moe_hal/gpu.

#include "device.h"
#include "gemm/gemm.h"
#include "moe_hal/gpu/activation_grad.h"
#include "moe_hal/gpu/aux_loss.h"
#include "moe_hal/gpu/routing.h"
#include "moe_hal/gpu/rows.h"

namespace moe::metax {
namespace {

void grouped_gemm(const GroupedGemmArgs& args, Scratch&, Device& device) {
  Product product{args.rows, args.offsets, args.weight, args.bias, args.out};
  product.untransposed = args.untransposed;
  multiply(product, device);
}

Tensor scratch_matrix(Scratch& scratch, DType dtype, int64_t rows, int64_t columns) {
  return {scratch.take<char>(rows * columns * bytes_of(dtype)), dtype, {rows, columns, 1}, {columns, 1, 1}};
}

// A sort, two GEMMs and the combine. The first GEMM finds its rows in `x` and applies the activation as it ends.
void fused_experts(const FusedExpertsArgs& args, Scratch& scratch, Device& device) {
  const int64_t top_k = args.ids.size[1], routes = args.ids.count(), experts = args.w13.experts();
  const Tensor order = scratch_matrix(scratch, DType::kInt32, routes, 1);
  const Tensor offsets = scratch_matrix(scratch, DType::kInt32, experts, 1);
  const Tensor slots = scratch_matrix(scratch, DType::kInt32, args.ids.size[0], top_k);
  const Tensor hidden = scratch_matrix(scratch, args.x.dtype, routes, args.w2.columns());
  const Tensor results = scratch_matrix(scratch, args.x.dtype, routes, args.out.size[1]);
  sort_routes({args.ids, args.expert_map, order, offsets, slots, {}, {}, 1}, scratch, device);
  if (scratch.falls_short()) return;

  Product up{args.x, offsets, args.w13, args.b13, args.preactivation};
  Product down{hidden, offsets, args.w2, args.b2, results};
  up.order = order;
  up.top_k = top_k;
  up.hidden = hidden;
  up.activation = args.activation;
  up.zero_tail = static_cast<bool>(args.preactivation);
  down.zero_tail = false;
  up.all_experts = down.all_experts = args.expert_map ? args.expert_map.size[0] : experts;
  multiply(up, device);
  multiply(down, device);
  combine_rows({results, slots, args.weights, args.out}, scratch, device);
}

template <class Args>
int64_t serve(void (*kernel)(const Args&, Scratch&, Device&), const Args& args, const Launch& launch) {
  Scratch scratch(launch);
  Device device(launch);
  kernel(args, scratch, device);
  return scratch.falls_short() ? scratch.needed() : device.finish();
}

}  // namespace

#define MOE_SERVE(kernel, Args)                                             \
  MOE_EXPORT int64_t moe_##kernel(const Args* args, const Launch* launch) { \
    return serve<Args>(kernel, *args, *launch);                             \
  }

MOE_SERVE(select_topk, SelectTopkArgs)
MOE_SERVE(sort_routes, SortRoutesArgs)
MOE_SERVE(gather_rows, GatherRowsArgs)
MOE_SERVE(combine_rows, CombineRowsArgs)
MOE_SERVE(grouped_gemm, GroupedGemmArgs)
MOE_SERVE(grouped_weight_grad, GroupedWeightGradArgs)
MOE_SERVE(aux_loss, AuxLossArgs)
MOE_SERVE(fused_route, FusedRouteArgs)
MOE_SERVE(fused_permute, FusedPermuteArgs)
MOE_SERVE(fused_experts, FusedExpertsArgs)
MOE_SERVE(fused_activation_grad, FusedActivationGradArgs)

MOE_EXPORT const char* moe_last_error() { return last_error; }

}  // namespace moe::metax
