// Running work on torch's threads. Work is claimed, not dealt, so a slow or busy core holds nobody up.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "moe_hal/abi.h"

namespace moe::cpu {

// Below this many element operations, waking the other threads costs more than it saves.
constexpr int64_t kWorthSharing = 1 << 16;

// All of the launch's threads or one: OpenMP tears threads down when a team shrinks.
inline int team_size(const Launch& launch, double operations) {
  return operations < kWorthSharing ? 1 : static_cast<int>(launch.threads);
}

void run_team(int threads, void (*body)(void* context, int member), void* context);

// Calls body(member) on up to `threads` threads, each with its own number below that.
template <class Body>
void on_team(int threads, Body body) {
  run_team(threads, [](void* context, int member) { (*static_cast<Body*>(context))(member); }, &body);
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Hands out [0, total) in runs that shrink toward the end, so that threads finish together.
class Claims {
 public:
  Claims(int64_t total, int threads, int64_t longest, int64_t shortest = 1)
      : total_(total), divisor_(threads == 1 ? 1 : 2 * threads), longest_(longest), shortest_(shortest) {}

  bool next(Range& range) {
    range.begin = taken_.load(std::memory_order_relaxed);
    do {
      if (range.begin >= total_) return false;
      range.end =
          std::min(range.begin + std::clamp(ceil_div(total_ - range.begin, divisor_), shortest_, longest_), total_);
    } while (!taken_.compare_exchange_weak(range.begin, range.end, std::memory_order_relaxed));
    return true;
  }

 private:
  const int64_t total_, divisor_, longest_, shortest_;
  std::atomic<int64_t> taken_{0};
};

// Calls body(index, member) for every index below `total`.
template <class Body>
void parallel_for(int threads, int64_t total, Body body) {
  Claims claims(total, threads, total);
  on_team(total > 1 ? threads : 1, [&](int member) {
    for (Range range; claims.next(range);) {
      for (int64_t index = range.begin; index < range.end; index++) body(index, member);
    }
  });
}

// An array for each member of a team, each on cache lines of its own.
template <class T>
class PerThread {
 public:
  PerThread(Scratch& scratch, int threads, int64_t count)
      : stride_(round_up(count, 64)), data_(scratch.take<T>(threads * stride_)) {}
  T* operator[](int member) const { return data_ + member * stride_; }

 private:
  int64_t stride_;
  T* data_;
};

}  // namespace moe::cpu
