// The arithmetic limit that benchmarks compare with: the GEMM's own step, on registers alone.

#include "gemm/tiling.h"
#include "threads.h"

namespace moe::cpu {

// Runs `rounds` rounds on each of `threads` threads, and returns how many multiplications and additions that was.
MOE_EXPORT int64_t moe_spin(DType dtype, int threads, int64_t rounds) {
  constexpr int kChains = kRegisters * 3 / 4;
  std::atomic<int64_t> operations{0};
  on_team(threads, [&](int) {
    with_math(dtype, [&](auto math) {
      // Read and written through memory that the compiler cannot see into, so that it keeps every chain.
      volatile float opaque = 0;
      const Words operand = Words(splat(opaque));
      Floats sums[kChains];
      MOE_UNROLL
      for (int i = 0; i < kChains; i++) sums[i] = splat(opaque);
      for (int64_t round = 0; round < rounds; round++) {
        MOE_UNROLL
        for (int i = 0; i < kChains; i++) sums[i] = math.step(Words(sums[i]), operand, sums[i]);
      }
      MOE_UNROLL
      for (int i = 0; i < kChains; i++) opaque = sum_lanes(sums[i]);
      operations += 2 * rounds * kChains * kLanes * math.kValues;
    });
  });
  return operations;
}

}  // namespace moe::cpu
