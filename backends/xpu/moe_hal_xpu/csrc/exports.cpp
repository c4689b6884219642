// The kernels' C interface. That of the GEMMs is in gemm/dispatch.cpp.

#include "experts.h"
#include "moe_hal/gpu/activation_grad.h"
#include "moe_hal/gpu/aux_loss.h"
#include "moe_hal/gpu/routing.h"

namespace moe::xpu {

#define MOE_SERVE(kernel, Args, plan)                                                                       \
  MOE_EXPORT int64_t moe_##kernel(const Args* args, const Launch* launch) {                                 \
    return Device::serve(*launch, [&](Scratch& scratch, Device& device) { plan(*args, scratch, device); }); \
  }

MOE_SERVE(select_topk, SelectTopkArgs, select_topk)
MOE_SERVE(sort_routes, SortRoutesArgs, sort_routes)
MOE_SERVE(gather_rows, GatherRowsArgs, gather_rows)
MOE_SERVE(combine_rows, CombineRowsArgs, combine_rows)
MOE_SERVE(aux_loss, AuxLossArgs, aux_loss)
MOE_SERVE(fused_route, FusedRouteArgs, fused_route)
MOE_SERVE(fused_permute, FusedPermuteArgs, prepare)
MOE_SERVE(fused_experts, FusedExpertsArgs, fused_experts)
MOE_SERVE(fused_activation_grad, FusedActivationGradArgs, fused_activation_grad)

}  // namespace moe::xpu
