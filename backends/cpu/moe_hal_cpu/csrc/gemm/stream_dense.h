// Streaming dense weights: squares go from memory through registers straight into the sums.
#pragma once

#include <algorithm>

#include "gemm/decoders.h"
#include "gemm/streams.h"

namespace moe::cpu {

// Weight rows a power of two apart share a cache set, which may have only 8 ways.
constexpr int kDenseStreams = std::max(kLanes, 8);
// Their sums take half the registers. More than twelve gain little, and are slow to compile.
constexpr int kMostDenseRows = std::min(kRegisters / 2 * kLanes / kDenseStreams, 12);

template <class Math, class Codes, int kRows>
MOE_INLINE void stream_square(const char* weights, int64_t stride, const uint32_t* rows, Floats (&sums)[kRows]) {
  for_transposed(weights, stride, [&](int word, Words raw) __attribute__((always_inline)) {
    unrolled<Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
      const Words operand = Codes::template step<step>(raw, Floats{});
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        sums[row] =
            Math::step(Math::broadcast(rows + row * kBlockSteps + word * Codes::kSteps + step), operand, sums[row]);
      }
    });
  });
}

// Multiplies kChains chains of `steps` steps from `first_step` on, side by side.
template <class Math, class Codes, int kRows, int kChains>
MOE_INLINE void stream_span(const Streams& streams, int64_t first_step, int64_t steps, Pacer& ahead) {
  constexpr int kVectors = kDenseStreams / kLanes, kStepBytes = 4 / Codes::kSteps;
  const char* weights = streams.weights + first_step * kStepBytes;
  const uint32_t* rows = streams.rows + first_step / kBlockSteps * kRows * kBlockSteps + first_step % kBlockSteps;
  Floats sums[kChains * kVectors][kRows] = {};
  for (const char* end = weights + steps * kStepBytes; weights < end;
       weights += kVectorBytes, rows += kLanes * Codes::kSteps) {
    MOE_UNROLL
    for (int i = 0; i < kChains * kVectors; i++) {
      const int step = i / kVectors * kDenseSteps;
      ahead.fetch<kLanes * kVectorBytes>();
      stream_square<Math, Codes>(weights + i % kVectors * kLanes * streams.bytes + step * kStepBytes, streams.bytes,
                                 rows + step / kBlockSteps * kRows * kBlockSteps + step % kBlockSteps, sums[i]);
    }
  }
  MOE_UNROLL
  for (int i = 0; i < kChains * kVectors; i++) {
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      float* const total = streams.sums.row(row) + i % kVectors * kLanes;
      store(total, sums[i][row] + (first_step == 0 && i < kVectors ? Floats{} : load<Floats>(total)));
    }
  }
}

// `bytes` must be whole vectors.
template <class Math, class Codes, int kRows>
__attribute__((noinline)) void stream_rows(const Streams streams, int count) {
  if constexpr (kRows > 1) {
    if (count < kRows) return stream_rows<Math, Codes, kRows - 1>(streams, count);
  }
  // With two steps to a word, a few chains leave the multipliers waiting longer than the memory does.
  constexpr int kChains = Codes::kSteps > 1 && kRows * kDenseStreams / kLanes <= 4 ? 2 : 1;
  const int64_t steps = streams.bytes * Codes::kSteps / 4;
  Pacer ahead{streams.next};
  int64_t step = 0;
  if constexpr (kChains > 1) {
    for (; step + kChains * kDenseSteps <= steps; step += kChains * kDenseSteps)
      stream_span<Math, Codes, kRows, kChains>(streams, step, kDenseSteps, ahead);
  }
  for (; step < steps; step += kDenseSteps)
    stream_span<Math, Codes, kRows, 1>(streams, step, std::min<int64_t>(kDenseSteps, steps - step), ahead);
}

}  // namespace moe::cpu
