// Fetches the next slab of weights into the cache, in address order and at an even pace, while this one is
// multiplied. Panels read across many rows at once, a pattern that hardware prefetchers follow badly.
#pragma once

#include "moe_hal/abi.h"

namespace moe::cpu {

constexpr int64_t kCacheLine = 64;

class Prefetcher {
 public:
  // Queues `runs` runs of `bytes` each.
  void add(const char* first, int64_t bytes, int64_t runs, int64_t stride) {
    if (stride == bytes) bytes *= runs, runs = 1;
    regions_[queued_++] = {reinterpret_cast<uintptr_t>(first), bytes, runs, stride};
    const bool aligned = (reinterpret_cast<uintptr_t>(first) | (runs > 1 ? stride : 0)) % kCacheLine == 0;
    lines_ += runs * (ceil_div(bytes, kCacheLine) + !aligned);
  }

  // Spreads what is queued over this many calls of `tick`.
  void pace(int64_t ticks) { rate_ = ceil_div(lines_ * kLineCost, ticks); }

  MOE_INLINE void tick() {
    int64_t credit = credit_ + rate_;
    uintptr_t next = next_;
    for (; credit > 0; credit -= kLineCost, next += kCacheLine) {
      if (__builtin_expect(next >= end_, 0) && !start_run(next)) {
        credit = rate_ = 0;
        break;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(next));
    }
    credit_ = credit;
    next_ = next;
  }

 private:
  static constexpr int64_t kLineCost = 256;  // So that a tick can be worth a fraction of a line.

  struct Region {
    uintptr_t first;
    int64_t bytes, runs, stride;
  };

  MOE_INLINE bool start_run(uintptr_t& next) {
    if (current_ == queued_) return false;
    Region& region = regions_[current_];
    next = region.first & -kCacheLine;
    end_ = region.first + region.bytes;
    region.first += region.stride;
    current_ += --region.runs == 0;
    return true;
  }

  uintptr_t next_ = 0, end_ = 0;
  int64_t credit_ = 0, rate_ = 0, lines_ = 0;
  int current_ = 0, queued_ = 0;
  Region regions_[3];  // Scales, zero points and codes.
};

}  // namespace moe::cpu
