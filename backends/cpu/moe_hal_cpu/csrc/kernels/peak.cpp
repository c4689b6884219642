// The arithmetic limit that benchmarks compare with: the GEMM's own step, on registers alone.

#include "gemm/tiling.h"
#include "simd/dot.h"
#include "threads.h"

namespace moe::cpu {
namespace {

// Repeats sum = step(sum, a, b), which makes `products` products in each lane, and returns the operations in all.
template <class Sum, class Step>
MOE_INLINE int64_t spin(int64_t rounds, int products, Step step) {
  constexpr int kChains = kRegisters * 3 / 4;
  // GCC copies each integer sum once an iteration, which must be too seldom to count.
  constexpr int kRoundsAtOnce = 4;
  // Read and written through memory that the compiler cannot see into, so that it keeps every chain.
  volatile float hidden = 0;
  const Words a = Words(splat(hidden)), b = Words(splat(hidden));
  Sum sums[kChains];
  MOE_UNROLL
  for (int i = 0; i < kChains; i++) sums[i] = Sum(splat(hidden));
  for (int64_t round = 0; round < rounds; round += kRoundsAtOnce) {
    MOE_UNROLL
    for (int repeat = 0; repeat < kRoundsAtOnce; repeat++) {
      MOE_UNROLL
      for (int i = 0; i < kChains; i++) sums[i] = step(sums[i], a, b);
    }
  }
  MOE_UNROLL
  for (int i = 0; i < kChains; i++) hidden = sum_lanes(Floats(sums[i]));
  return 2 * rounds * kChains * kLanes * products;
}

int64_t spin_bytes(int64_t rounds) {
  return spin<Words>(rounds, 4, [](Words sum, Words a, Words) { return Words(dot_step(DotSums(sum), sum, a)); });
}

// The step for many rows of 16 bits: Winograd's, or one for each byte plane.
int64_t spin_shorts(int64_t rounds) {
#ifdef MOE_PREFERS_WINOGRAD
  return spin<Words>(rounds, 4, [](Words sum, Words a, Words b) {
    const UnsignedShorts values = UnsignedShorts(sum);
    return sum + dot_shorts(Words(values + UnsignedShorts(a)), Words(values + UnsignedShorts(b)));
  });
#else
  return spin_bytes(rounds) / 2;
#endif
}

int64_t spin_on_one_thread(DType inputs, int64_t rounds) {
  if (inputs == DType::kByte) return spin_bytes(rounds);
  if (inputs == DType::kInt16) return spin_shorts(rounds);
  int64_t operations = 0;
  with_math(inputs, [&](auto math) {
    const auto step = [&](Floats sum, Words a, Words) { return math.step(Words(sum), a, sum); };
    operations = spin<Floats>(rounds, math.kValues, step);
  });
  return operations;
}

}  // namespace

// Runs `rounds` rounds on each of `threads` threads, and returns how many multiplications and additions that was.
// kByte and kInt16 are the integers that meet 4-bit codes.
MOE_EXPORT int64_t moe_spin(DType inputs, int threads, int64_t rounds) {
  std::atomic<int64_t> operations{0};
  on_team(threads, [&](int) { operations += spin_on_one_thread(inputs, rounds); });
  return operations;
}

}  // namespace moe::cpu
