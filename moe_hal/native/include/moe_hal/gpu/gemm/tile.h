// A block's tile of a product, 128 columns wide, for the tiled GEMM and the weight gradient.
//
// The depth goes by in steps. In each, the threads fetch both operands into registers, and while those loads are in
// flight, they multiply the last step's panels. Operands are decoded once, on their way into a panel in shared memory.
// A tile's rows and columns are its operands' "lines", and places along the depth are "levels".
//
// An `Engine` says how, for one kind of arithmetic unit:
//
//   kRows, kStep      The tile's height, and the depth of a step.
//   Panel             One operand's step.
//   Floats, Codes<N>  A thread's share of an operand. `fetch(level)` loads it, and `put(panel)` stores it, with zeros
//                     past the depth.
//   Sums              A thread's share of the result, with `add_step` and `put_in_band`.
#pragma once

#include "moe_hal/gpu/block.h"
#include "moe_hal/gpu/packed.h"

namespace moe::gpu::tile {

constexpr int kColumns = 128;
constexpr int kRun = 8, kRunsAcross = kColumns / kRun;
constexpr int kQuad = 4;                  // Floats in the widest access.
constexpr int kPitch = kColumns + kQuad;  // Keeps quads aligned, and moves each row to other banks.
constexpr int kBandRows = 32;             // The sums leave through the panels' memory, this many rows at a time.

using Band = float[kBandRows][kPitch];

template <class Engine>
union alignas(kWidestAccess) Shared {
  typename Engine::Panel panels[2];
  Band band;
};

// A matrix of floats, as an operand reads it. Strides count elements.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t start, row_stride, column_stride, columns;
};

MOE_INLINE Matrix rows_from(const Tensor& rows, int64_t first) {
  return {rows.data, rows.dtype, offset_of(rows, first, 0), rows.stride[0], rows.stride[1], rows.size[1]};
}

MOE_INLINE Matrix matrix_of(const Tensor& stack, int64_t expert) {
  return {stack.data, stack.dtype, offset_of(stack, expert, 0), stack.stride[1], stack.stride[2], stack.size[2]};
}

// How an operand meets the depth. Its constructor also takes `index_at(line)`, which is the stored row of that line,
// or its stored column if the rows run across the depth, or -1 for none.
struct Walk {
  int32_t depth;
  bool across;
};

// `drain(first, count)` is called with those rows of the result in the band.
template <class Engine, class Block, class Left, class Right, class Drain>
MOE_DEVICE void multiply(const Block& block, Shared<Engine>& shared, Left left, Right right, int height, int32_t depth,
                         Drain drain) {
  typename Engine::Sums sums(block.thread(), height);
  // The first round only fetches, so that the code of a fetch appears once.
  for (int32_t level = 0;; level += Engine::kStep) {
    if (level < depth) {
      left.fetch(level);
      right.fetch(level);
    }
    if (level > 0) sums.add_step(shared.panels[0], shared.panels[1], depth - (level - Engine::kStep));
    block.sync_local();
    if (level >= depth) break;
    left.put(shared.panels[0]);
    right.put(shared.panels[1]);
    block.sync_local();
  }
  MOE_KEEP_LOOP
  for (int first = 0; first < height; first += kBandRows) {
    sums.put_in_band(shared.band, first);
    block.sync_local();
    drain(first, lesser(height - first, kBandRows));
    block.sync_local();
  }
}

// Rounds a band's first `count` rows into a contiguous matrix that is `width` wide, at [top, left], in wide stores.
template <class Block>
MOE_DEVICE void store_band(const Block& block, const Band& band, int count, const Tensor& out, int64_t width,
                           int64_t top, int64_t left) {
  const int line = block.thread() % kRunsAcross * kRun;
  MOE_KEEP_LOOP
  for (int row = block.thread() / kRunsAcross; row < count && left + line < width; row += kThreads / kRunsAcross) {
    store_floats<kRun>(out, (top + row) * width + left + line, &band[row][line], width - left - line);
  }
}

}  // namespace moe::gpu::tile
