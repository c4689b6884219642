// Streaming dense weights: squares go from memory through registers straight into the sums.
#pragma once

#include <algorithm>

#include "gemm/streams.h"

namespace moe::cpu {

// Rows a power of two apart share a cache set, which may have only 8 ways. Narrow weights need more all the same,
// since each vector of rows is one chain of steps, and theirs are twice as long for the bytes.
template <class Codes>
constexpr int kStreams = std::max(kLanes, 8 * Codes::kSteps);

// A square and the sums must fit the registers together.
template <class Codes>
constexpr int kMostStreamedRows = kLanes == 16 && Codes::kSteps == 1 ? 6 : 2;

template <class Math, class Codes, int kRows>
MOE_INLINE void stream_square(const char* weights, int64_t stride, const uint32_t* rows, Floats (&sums)[kRows]) {
  Words words[kLanes];
  load_transposed(weights, stride, words, 1);
  unrolled<kLanes * Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
    const Words operand = Codes::template step<step % Codes::kSteps>(words[step / Codes::kSteps], Floats{});
    MOE_UNROLL
    for (int row = 0; row < kRows; row++)
      sums[row] = Math::step(Math::broadcast(rows + row * kBlockSteps + step), operand, sums[row]);
  });
}

// `bytes` must be whole vectors.
template <class Math, class Codes, int kRows>
__attribute__((noinline)) void stream_rows(const Streams streams, int count) {
  if constexpr (kRows > 1) {
    if (count < kRows) return stream_rows<Math, Codes, kRows - 1>(streams, count);
  }
  constexpr int kSquareSteps = kLanes * Codes::kSteps, kStreamVectors = kStreams<Codes> / kLanes;
  Pacer ahead{streams.next};
  for (int64_t byte = 0, step = 0; byte < streams.bytes;) {
    const bool first = byte == 0;
    const uint32_t* rows = streams.rows + step / kBlockSteps * kRows * kBlockSteps + step % kBlockSteps;
    Floats sums[kStreamVectors][kRows] = {};
    do {
      ahead.fetch<kStreams<Codes> * kVectorBytes>();
      MOE_UNROLL
      for (int v = 0; v < kStreamVectors; v++) {
        stream_square<Math, Codes>(streams.weights + v * kLanes * streams.bytes + byte, streams.bytes, rows, sums[v]);
      }
      rows += kSquareSteps, step += kSquareSteps, byte += kVectorBytes;
    } while (step % kDenseSteps && byte < streams.bytes);

    MOE_UNROLL
    for (int i = 0; i < kRows * kStreamVectors; i++) {
      const int row = i / kStreamVectors, v = i % kStreamVectors;
      float* const total = streams.sums.row(row) + v * kLanes;
      store(total, sums[v][row] + (first ? Floats{} : load<Floats>(total)));
    }
  }
}

}  // namespace moe::cpu
