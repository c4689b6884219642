// The microkernel for many rows: a tile of packed input rows times one panel, with the partial sums in registers.
#pragma once

#include "gemm/decoders.h"
#include "gemm/prefetch.h"
#include "gemm/summation.h"

namespace moe::cpu {

// One block of depth. `panel`, `scales` and `zeros` have kTileVectors vectors to a word or group.
struct DepthBlock {
  const uint32_t* rows;  // kBlockSteps words apart.
  const Words* panel;
  int chunks, segment_chunks;
  const Floats *scales, *zeros;
  float* sums;
  int64_t sums_stride;
  bool first;  // The sums hold nothing yet.
};

template <class Math, int kRows, int kVectors>
MOE_INLINE void multiply_chunk(const uint32_t* rows, const Words* panel, Floats (&sums)[kRows][kVectors]) {
  // Unrolled whole, this makes GCC move the sums between registers, and spill some.
#pragma GCC unroll 2
  for (int step = 0; step < kChunkSteps; step++) {
    Words weights[kVectors];
    MOE_UNROLL
    for (int v = 0; v < kVectors; v++) weights[v] = opaque(panel[step * kTileVectors + v]);
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      const Words input = Math::broadcast(rows + row * kBlockSteps + step);
      MOE_UNROLL
      for (int v = 0; v < kVectors; v++) sums[row][v] = Math::step(input, weights[v], sums[row][v]);
    }
  }
}

// Prefetches the next tile's input rows, since many rows outgrow the L2 cache. A cache line holds two chunks of a row,
// so even chunks fetch one half of the rows, and odd chunks the other.
MOE_INLINE void prefetch_next_rows(const uint32_t* rows, int chunk) {
  const uint32_t* const half = rows + (kTileRows + chunk % 2 * kTileRows / 2) * kBlockSteps;
  MOE_UNROLL
  for (int row = 0; row < kTileRows / 2; row++) __builtin_prefetch(half + row * kBlockSteps);
}

// kRows rows from `first_row`, by kVectors vectors from `first_vector`.
template <class Math, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const DepthBlock& block, int first_row, int first_vector,
                                             Prefetcher& prefetcher) {
  const uint32_t* rows = block.rows + first_row * kBlockSteps;
  const Words* panel = block.panel + first_vector;
  for (int chunk = 0, group = first_vector; chunk < block.chunks; group += kTileVectors) {
    const bool first = block.first && chunk == 0;
    const int end = chunk + block.segment_chunks < block.chunks ? chunk + block.segment_chunks : block.chunks;
    Floats sums[kRows][kVectors] = {};
    do {
      prefetcher.tick();
      if constexpr (kRows == kTileRows) prefetch_next_rows(rows, chunk);
      multiply_chunk<Math>(rows, panel, sums);
      rows += kChunkSteps;
      panel += kChunkSteps * kTileVectors;
    } while (++chunk < end);

    Floats scales[kVectors];
    MOE_UNROLL
    for (int v = 0; v < kVectors; v++) scales[v] = block.scales[group + v];
    const int64_t stride = block.sums_stride;
    float* const totals = block.sums + first_row * stride + first_vector * kLanes;
    // The first segment reads its totals from a row of zeros, so that it needs no copy of this loop.
    static constexpr Floats kZeros[kTileVectors] = {};
    const float* const before = first ? reinterpret_cast<const float*>(kZeros) : totals;
    const int64_t before_stride = first ? 0 : stride;
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      MOE_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const Floats total = load<Floats>(before + row * before_stride + v * kLanes);
        store(totals + row * stride + v * kLanes, add_partial(total, sums[row][v], scales[v]));
      }
    }
  }
}

// The widest tile whose sums leave a quarter of the registers free.
constexpr int vectors_for(int rows) { return (rows + 1) * kTileVectors < kRegisters ? kTileVectors : kTileVectors / 2; }

// Multiplies `count` rows, at most kMostRows, by the whole width of the panel.
template <class Math, int kMostRows>
MOE_INLINE void multiply_rows(const DepthBlock& block, int first_row, int count, Prefetcher& prefetcher) {
  if constexpr (kMostRows > 1) {
    if (count < kMostRows) return multiply_rows<Math, kMostRows - 1>(block, first_row, count, prefetcher);
  }
  constexpr int kVectors = vectors_for(kMostRows);
  for (int v = 0; v < kTileVectors; v += kVectors) {
    multiply_tile<Math, kMostRows, kVectors>(block, first_row, v, prefetcher);
  }
}

// The height of the next tile. The last two share their rows, since a low tile has too few sums to hide latency.
constexpr int next_tile_rows(int left) {
  if (left <= kTileRows || left > kTileRows + 3) return left < kTileRows ? left : kTileRows;
  return left == kTileRows + 2 ? kTileRows - 2 : kTileRows - 1;
}

// How often multiplying `rows` rows ticks the prefetcher for each chunk.
constexpr int64_t ticks_per_chunk(int rows) {
  int64_t ticks = 0;
  for (; rows > 0; rows -= next_tile_rows(rows)) ticks += kTileVectors / vectors_for(next_tile_rows(rows));
  return ticks;
}

// Decodes a block's raw words into a panel with an operand for each step.
template <class Codes>
void decode_panel(const DepthBlock& block, const Words* raw, Words* decoded, Prefetcher& prefetcher) {
  const Floats* zeros = block.zeros;
  for (int chunk = 0, left = block.segment_chunks; chunk < block.chunks; chunk++) {
    prefetcher.tick();
    for (int word = 0; word < kChunkSteps / Codes::kSteps; word++) {
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        const Words codes = opaque(raw[v]);
        const Floats zero = zeros[v];
        unrolled<Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
          decoded[step * kTileVectors + v] = Codes::template step<step>(codes, zero);
        });
      }
      raw += kTileVectors;
      decoded += Codes::kSteps * kTileVectors;
    }
    if (--left == 0) left = block.segment_chunks, zeros += kTileVectors;
  }
}

// Multiplies `rows` rows by a decoded panel.
template <class Math>
void multiply_block(const DepthBlock& block, int rows, Prefetcher& prefetcher) {
  for (int row = 0, count; row < rows; row += count) {
    count = next_tile_rows(rows - row);
    multiply_rows<Math, kTileRows>(block, row, count, prefetcher);
  }
}

}  // namespace moe::cpu
