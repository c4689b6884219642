// The `Block` and `Device` of moe_hal/gpu/block.h, in the CUDA dialect.
#pragma once

#include "moe_hal/cuda_dialect/runtime.h"
// After the runtime, whose qualifiers it uses.
#include "moe_hal/gpu/block.h"

namespace moe::cuda_dialect {

using namespace gpu;

struct Math {
  using Value = float;
  MOE_INLINE static float exp(float x) { return expf(x); }
  MOE_INLINE static float erfc(float x) { return erfcf(x); }
  MOE_INLINE static float log1p(float x) { return log1pf(x); }
  MOE_INLINE static float sqrt(float x) { return sqrtf(x); }
};

struct Block {
  MOE_DEVICE int thread() const { return threadIdx.x; }
  MOE_DEVICE int64_t index() const { return blockIdx.x; }
  MOE_DEVICE void sync() const { __syncthreads(); }
  MOE_DEVICE void sync_local() const { __syncthreads(); }
  MOE_DEVICE int32_t add(int32_t* address, int32_t value) const { return atomicAdd(address, value); }
  MOE_DEVICE void reject() const { MOE_REJECT_INDEX(); }
};

// The second bound keeps a compiler from spilling registers to make room for one more block.
template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1) enter(const Kernel kernel) {
  MOE_SHARED(typename Kernel::Shared, shared);
  kernel(Block{}, shared);
}

// Why this thread's last call failed.
inline thread_local const char* last_error = "";

// Makes the tensors' card current for one call, and queues kernels on torch's stream until one is refused.
class Device {
 public:
  using Math = cuda_dialect::Math;

  explicit Device(const Launch& launch)
      : stream_(static_cast<MOE_RUNTIME(Stream_t)>(launch.stream)),
        card_(static_cast<int>(launch.device_index)),
        previous_card_(card_) {
    check(MOE_RUNTIME(GetDevice)(&previous_card_));
    if (previous_card_ != card_) check(MOE_RUNTIME(SetDevice)(card_));
  }
  Device(const Device&) = delete;
  ~Device() {
    if (previous_card_ != card_) check(MOE_RUNTIME(SetDevice)(previous_card_));
  }

  int card() const { return card_; }

  // Grids have one axis, since the others stop at 65,535.
  template <class Kernel>
  void run(int64_t blocks, const Kernel& kernel) {
    if (blocks > INT32_MAX) fail("it needs more than 2^31 blocks");
    if (failed_) return;
    report_launch<Kernel>();
    MOE_LAUNCH(enter<Kernel>, static_cast<unsigned>(blocks), kThreads, typename Kernel::Shared, stream_, kernel);
    check(MOE_RUNTIME(GetLastError)());
  }

  void fail(const char* reason) {
    if (!failed_) last_error = reason;
    failed_ = true;
  }

  Status finish() const {
    const bool rejected = MOE_INDEX_WAS_REJECTED();
    return failed_ ? kFailed : rejected ? kBadIndex : kOk;
  }

 private:
  void check(MOE_RUNTIME(Error_t) error) {
    if (error != MOE_RUNTIME(Success)) fail(MOE_RUNTIME(GetErrorString)(error));
  }

  MOE_RUNTIME(Stream_t) stream_;
  int card_, previous_card_;
  bool failed_ = false;
};

}  // namespace moe::cuda_dialect
