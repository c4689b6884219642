// The C ABI.

#include "gemm/gemm.h"
#include "moe_hal/gpu/activation_grad.h"
#include "moe_hal/gpu/aux_loss.h"
#include "moe_hal/gpu/experts.h"
#include "moe_hal/gpu/routing.h"
#include "prepare.h"
#include "xmx/xmx.h"

namespace moe::xpu {
namespace {

void grouped_gemm(const GroupedGemmArgs& args, Scratch&, Device& device) { multiply(product_of(args), device); }

// A small batch takes four launches in any weight format. A large one is only sorted, unless the XMX kernel comes next,
// whose block loads cannot gather.
void fused_experts(const FusedExpertsArgs& args, Scratch& scratch, Device& device) {
  run_experts(args, scratch, device, [&](const FusedPermuteArgs& permute) {
    const bool copies_rows =
        prepares_in_one_launch(args.ids) || xmx::takes({permute.rows, permute.sort.offsets, args.w13, {}, {}}, device);
    copies_rows ? prepare(permute, scratch, device) : sort_routes(permute.sort, scratch, device);
    return copies_rows;
  });
}

}  // namespace

#define MOE_SERVE(kernel, Args, plan)                                                                       \
  MOE_EXPORT int64_t moe_##kernel(const Args* args, const Launch* launch) {                                 \
    return Device::serve(*launch, [&](Scratch& scratch, Device& device) { plan(*args, scratch, device); }); \
  }

MOE_SERVE(select_topk, SelectTopkArgs, select_topk)
MOE_SERVE(sort_routes, SortRoutesArgs, sort_routes)
MOE_SERVE(gather_rows, GatherRowsArgs, gather_rows)
MOE_SERVE(combine_rows, CombineRowsArgs, combine_rows)
MOE_SERVE(grouped_gemm, GroupedGemmArgs, grouped_gemm)
MOE_SERVE(grouped_weight_grad, GroupedWeightGradArgs, grouped_weight_grad)
MOE_SERVE(aux_loss, AuxLossArgs, aux_loss)
MOE_SERVE(fused_route, FusedRouteArgs, fused_route)
MOE_SERVE(fused_permute, FusedPermuteArgs, prepare)
MOE_SERVE(fused_experts, FusedExpertsArgs, fused_experts)
MOE_SERVE(fused_activation_grad, FusedActivationGradArgs, fused_activation_grad)

}  // namespace moe::xpu
