// What the kernels in this folder ask of a GPU dialect, and the ways in which a block's threads work together.
//
// But for a matrix instruction, they use barriers, shared memory and integer atomics alone, so the width of a warp is
// nothing to them. A kernel is a functor made on the host, with a trivial `Shared` of at most 32 KiB. A dialect
// supplies two classes:
//
//   Device   Math                  For `Activations`, with `log1p` and `sqrt` too.
//            run(blocks, kernel)   Queues blocks of kThreads threads, which each call kernel(block, shared).
//            fail(reason)          Makes the call end in an error. It may return, but then queues nothing more.
//   Block    thread(), index()     The thread's place in its block, and the block's in the grid.
//            sync()                A barrier that orders the block's accesses to shared and global memory.
//            sync_local()          The same, but it need order only shared memory. The GEMMs use it.
//            add(address, value)   An atomic addition to an int32 in either memory. It gives the old value.
//            reject()              Reports an index that is out of range. It may return.
//
// A function that takes a `Scratch` returns with nothing queued if that falls short.
#pragma once

#include "moe_hal/gpu/numbers.h"

// Marks what never runs on the host.
#ifndef MOE_DEVICE
#define MOE_DEVICE MOE_INLINE
#endif

// Marks long loops that a dialect may want unrolled. An emulator would only take longer to compile them.
#ifndef MOE_UNROLL_ON_GPU
#define MOE_UNROLL_ON_GPU MOE_KEEP_LOOP
#endif

namespace moe::gpu {

// Lets a test see which kernels a call chose. A backend exports `moe_observe_launches`, which sets it.
using LaunchObserver = void (*)(const char* name);
inline LaunchObserver launch_observer = nullptr;

// For `Device::run`. The name that the observer gets includes the kernel's type.
template <class Kernel>
void report_launch() {
  if (launch_observer) launch_observer(__PRETTY_FUNCTION__);
}

constexpr int kThreads = 256;
// Fewer blocks than this leave much of a card's hundred or so processors idle.
constexpr int64_t kFewBlocks = 64;

struct NoShared {};

// Cuts a block into equal teams of neighbouring threads, each a power of two in size.
class Teams {
 public:
  explicit Teams(int64_t wanted_size) {
    while (size() < lesser<int64_t>(wanted_size, kThreads)) shift_++;
  }
  MOE_INLINE int size() const { return 1 << shift_; }
  MOE_INLINE int count() const { return kThreads >> shift_; }
  MOE_INLINE int team(int thread) const { return thread >> shift_; }
  MOE_INLINE int lane(int thread) const { return thread & (size() - 1); }

  // Gives every thread its team's values, joined in a fixed order. The whole block must call it.
  template <class Block, class Join>
  MOE_DEVICE float reduce(const Block& block, float (&shared)[kThreads], float value, Join join) const {
    const int me = lane(block.thread());
    float* const values = shared + (block.thread() - me);
    values[me] = value;
    block.sync();
    if (size() > kFold) {
      if (me < kFold) {
        for (int other = me + kFold; other < size(); other += kFold) value = join(value, values[other]);
        values[me] = value;
      }
      block.sync();
    }
    value = values[0];
    for (int other = 1; other < lesser(size(), kFold); other++) value = join(value, values[other]);
    block.sync();
    return value;
  }

  template <class Block>
  MOE_DEVICE float sum(const Block& block, float (&shared)[kThreads], float value) const {
    return reduce(block, shared, value, [](float a, float b) { return a + b; });
  }

 private:
  static constexpr int kFold = 32;
  int shift_ = 0;
};

// Gives each thread one run of one row of a matrix. Neighbours take neighbouring runs, and narrow rows share a block.
class RunGrid {
 public:
  struct Place {
    int64_t row, column;
    bool inside;
  };

  RunGrid(int64_t rows, int64_t columns, int run)
      : teams_(ceil_div(columns, run)),
        rows_(rows),
        columns_(columns),
        run_(run),
        spans_(static_cast<uint32_t>(ceil_div(columns, run * teams_.size()))) {}

  int64_t blocks() const { return ceil_div(rows_, teams_.count()) * spans_; }

  template <class Block>
  MOE_DEVICE Place place(const Block& block) const {
    const uint32_t index = static_cast<uint32_t>(block.index());
    const int64_t row = int64_t{index / spans_} * teams_.count() + teams_.team(block.thread());
    const int64_t column = (int64_t{index % spans_} * teams_.size() + teams_.lane(block.thread())) * run_;
    return {row, column, row < rows_ && column < columns_};
  }

 private:
  Teams teams_;
  int64_t rows_, columns_;
  int run_;
  uint32_t spans_;
};

// A prefix sum over a block's threads, as a square: each adds the rows above it and its own row up to itself.
struct Scan {
  static constexpr int kSide = 16;
  static_assert(kSide * kSide == kThreads);

  struct Sums {
    int32_t before, total;
  };

  int32_t values[kThreads], rows[kSide];

  template <class Block>
  MOE_DEVICE Sums operator()(const Block& block, int32_t value) {
    const int me = block.thread(), my_row = me / kSide;
    values[me] = value;
    block.sync();
    Sums sums = {0, 0};
    for (int other = my_row * kSide; other < me; other++) sums.before += values[other];
    if (me % kSide == kSide - 1) rows[my_row] = sums.before + value;
    block.sync();
    for (int row = 0; row < kSide; row++) {
      sums.before += row < my_row ? rows[row] : 0;
      sums.total += rows[row];
    }
    return sums;
  }
};

}  // namespace moe::gpu
