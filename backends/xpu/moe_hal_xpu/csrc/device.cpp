// The emulation queue, and what Python asks of the library itself.

#include "device.h"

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

MOE_EXPORT void moe_observe_launches(LaunchObserver observer) { launch_observer = observer; }

MOE_EXPORT const char* moe_last_error() { return last_error().c_str(); }

MOE_EXPORT int moe_xpu_compiler_version() { return __INTEL_LLVM_COMPILER; }

// The queue's address, or kFailed.
MOE_EXPORT int64_t moe_xpu_emulation_queue() {
  return Device::reporting_errors([] { return reinterpret_cast<int64_t>(&emulation_queue()); });
}

}  // namespace moe::xpu
