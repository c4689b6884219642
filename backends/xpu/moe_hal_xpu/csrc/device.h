// How kernels reach a SYCL queue. Every launch passes through `Device::run`, so a GPU's limits bind in emulation too.
#pragma once

#include <cassert>
#include <stdexcept>
#include <string>
#include <sycl/sycl.hpp>

#ifdef NDEBUG
#error "Device assertions are how a bad index is reported, so NDEBUG must stay undefined"
#endif

#define MOE_HALF sycl::half

#include "moe_hal/gpu/block.h"

namespace moe::xpu {

using namespace moe::gpu;

constexpr int kLanes = 16, kSubGroups = kThreads / kLanes;
// The least that any Intel GPU offers.
constexpr size_t kMostGroupSize = 512, kMostLocalBytes = 64 * 1024, kMostArgumentBytes = 2048;
static_assert(kThreads <= kMostGroupSize);
// SYCL counts a launch's work-items in an int.
constexpr int64_t kMostGroupsPerLaunch = (int64_t{1} << 30) / kMostGroupSize;

struct Math {
  using Value = float;
  MOE_INLINE static float exp(float x) { return sycl::exp(x); }
  MOE_INLINE static float erfc(float x) { return sycl::erfc(x); }
  MOE_INLINE static float log1p(float x) { return sycl::log1p(x); }
  MOE_INLINE static float sqrt(float x) { return sycl::sqrt(x); }
};

// One work-item's view of its work-group.
class Block {
 public:
  MOE_INLINE Block(sycl::nd_item<1> item, int64_t first, int32_t* rejected)
      : item_(item), first_(first), rejected_(rejected) {}

  MOE_INLINE int64_t index() const { return first_ + item_.get_group_linear_id(); }
  MOE_INLINE int thread() const { return item_.get_local_linear_id(); }
  MOE_INLINE sycl::sub_group sub_group() const { return item_.get_sub_group(); }
  MOE_INLINE int sub_group_index() const { return sub_group().get_group_linear_id(); }
  MOE_INLINE int lane() const { return sub_group().get_local_linear_id(); }

  MOE_INLINE void sync() const { sycl::group_barrier(item_.get_group()); }
  // Leaves global memory unordered, so that loads which are in flight stay so.
  MOE_INLINE void sync_local() const { item_.barrier(sycl::access::fence_space::local_space); }

  MOE_INLINE int32_t add(int32_t* to, int32_t value) const {
    return sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::device>(*to).fetch_add(value);
  }

  MOE_INLINE void reject() const {
    assert(rejected_ && "moe_hal: an id, a map entry, a slot or an offset is out of range");
    reject_emulated();
  }
  // For a model of an instruction, where an assertion at each use would be slow to compile.
  MOE_INLINE void reject_emulated() const {
    if (rejected_) *rejected_ = 1;
  }

 private:
  sycl::nd_item<1> item_;
  int64_t first_;
  int32_t* rejected_;  // Null on a GPU.
};

template <class Entry>
MOE_INLINE void enter([[maybe_unused]] const Entry& entry, [[maybe_unused]] sycl::nd_item<1> item) {
#ifdef __SYCL_DEVICE_ONLY__  // The host's pass would spend time on a copy that never runs.
  using Shared = typename decltype(entry.kernel)::Shared;
  static_assert(sizeof(Shared) <= kMostLocalBytes && sizeof(Entry) <= kMostArgumentBytes);
  entry.kernel(Block(item, entry.first, entry.rejected),
               *sycl::ext::oneapi::group_local_memory_for_overwrite<Shared>(item.get_group()));
#endif
}

// A kernel that asks the device for more than fp16, such as fp64, does not compile.
template <class Kernel>
struct Entry {
  Kernel kernel;
  int64_t first;
  int32_t* rejected;

  [[sycl::reqd_work_group_size(kThreads), sycl::reqd_sub_group_size(kLanes), sycl::device_has(sycl::aspect::fp16)]] void
  operator()(sycl::nd_item<1> item) const {
    enter(*this, item);
  }
};

// The in-order queue of the OpenCL CPU device, whose kernels read host memory.
sycl::queue& emulation_queue();
std::string& last_error();

// The launches of one call. With no stream they are emulated, and only then does the host wait.
class Device {
 public:
  using Math = xpu::Math;

  explicit Device(const Launch& launch)
      : emulated_(!launch.stream), queue_(emulated_ ? emulation_queue() : *static_cast<sycl::queue*>(launch.stream)) {}

  const sycl::queue& queue() const { return queue_; }

  template <template <class> class Way = Entry, class Kernel>
  void run(int64_t blocks, const Kernel& kernel, int threads = kThreads) {
    report_launch<Kernel>();
    for (int64_t first = 0; first < blocks; first += kMostGroupsPerLaunch) {
      const sycl::nd_range<1> range(lesser(blocks - first, kMostGroupsPerLaunch) * threads, threads);
      const Way<Kernel> entry{kernel, first, emulated_ ? &rejected_ : nullptr};
      sycl::ext::oneapi::experimental::nd_launch(queue_, range, entry);
    }
  }

  void fail(const char* reason) const { throw std::runtime_error(reason); }

  // Runs `plan(scratch, device)`, and gives its outcome as the C ABI has it. No exception may cross that.
  template <class Plan>
  static int64_t serve(const Launch& launch, Plan plan) noexcept {
    return reporting_errors([&]() -> int64_t {
      Device device(launch);
      Scratch scratch(launch);
      const int64_t status = reporting_errors([&] {
        plan(scratch, device);
        return scratch.falls_short() ? scratch.needed() : int64_t{kOk};
      });
      // After a failure too, since the caller is about to free what earlier launches use.
      if (device.emulated_) device.queue_.wait_and_throw();
      return status == kOk && device.rejected_ ? kBadIndex : status;
    });
  }

  template <class Action>
  static int64_t reporting_errors(Action action) noexcept {
    try {
      return action();
    } catch (const std::exception& error) {
      last_error() = error.what();
      return kFailed;
    }
  }

 private:
  const bool emulated_;
  sycl::queue& queue_;
  int32_t rejected_ = 0;
};

}  // namespace moe::xpu
