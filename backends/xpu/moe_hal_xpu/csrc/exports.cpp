// The library's C interface, but for the GEMMs' part of it.

#include "experts.h"
#include "moe_hal/gpu/activation_grad.h"
#include "moe_hal/gpu/aux_loss.h"
#include "moe_hal/gpu/routing.h"

namespace moe::xpu {

sycl::queue& emulation_queue() {
  const auto rethrow = [](const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
  };
  // Never destroyed, since the runtime may be gone before this library's destructors run.
  static auto* const queue = new sycl::queue(sycl::cpu_selector_v, rethrow, sycl::property::queue::in_order{});
  return *queue;
}

std::string& last_error() {
  thread_local std::string message;
  return message;
}

MOE_EXPORT const char* moe_last_error() { return last_error().c_str(); }

MOE_EXPORT int moe_xpu_compiler_version() { return __INTEL_LLVM_COMPILER; }

// The queue's address, or kFailed.
MOE_EXPORT int64_t moe_xpu_emulation_queue() {
  return Device::reporting_errors([] { return reinterpret_cast<int64_t>(&emulation_queue()); });
}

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
