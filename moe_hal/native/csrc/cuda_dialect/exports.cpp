// The C ABI.

#include "moe_hal/cuda_dialect/gemm.h"
#include "moe_hal/gpu/activation_grad.h"
#include "moe_hal/gpu/aux_loss.h"
#include "moe_hal/gpu/experts.h"
#include "moe_hal/gpu/routing.h"

namespace moe::cuda_dialect {
namespace {

void grouped_gemm(const GroupedGemmArgs& args, Scratch&, Device& device) { multiply(product_of(args), device); }

void fused_experts(const FusedExpertsArgs& args, Scratch& scratch, Device& device) {
  run_experts(args, scratch, device, [&](const FusedPermuteArgs& permute) {
    sort_routes(permute.sort, scratch, device);
    return false;
  });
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

MOE_EXPORT void moe_observe_launches(LaunchObserver observer) { launch_observer = observer; }

MOE_EXPORT const char* moe_last_error() { return last_error; }

}  // namespace moe::cuda_dialect
