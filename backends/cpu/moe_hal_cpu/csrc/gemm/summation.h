// The order of summation, which every GEMM kernel takes from here.
//
// The depth is cut into *segments* of equal length. Each has a partial sum, which starts at zero and takes one step at
// a time in rising depth. The partial sums are scaled and added to the total, also in rising depth:
//
//   total = 0
//   for each segment:
//     partial = 0
//     for each step:  partial = Math::step(input, weight, partial)
//     total = add_partial(total, partial, scale)
//
// NVFP4's factor then multiplies the total.
//
// A segment's length depends on the weights and the instruction set alone: never on the number of rows, the kernel or
// the thread. So a token's result has the same bits in any batch. gemm/extremes.h mends the sums that leave
// fp32's range before they are scaled.
#pragma once

#include "gemm/matrix.h"

namespace moe::cpu {

// For weights whose sums need no scale. A dense panel holds one segment, and this keeps it to 16 KiB of the L1 cache.
constexpr int kDenseSegmentSteps = kLanes == 16 ? kBlockSteps / 2 : kBlockSteps;

// Whether the weights are contiguous along the depth, with no scale group that ends inside a segment. Then kernels read
// them as raw words, and scale the partial sums. Any other weights are scaled as they are packed, and summed as dense.
template <class Math>
bool can_read_words(const Matrix& matrix) {
  if (matrix.sums_down_columns || !matrix.data.has_contiguous_rows()) return false;
  const int64_t group = matrix.block_columns;
  return !matrix.quantized() || group >= matrix.columns || group % (kChunkSteps * Math::kValues) == 0;
}

template <class Math>
bool scales_partial_sums(const Matrix& matrix) {
  return matrix.quantized() && can_read_words<Math>(matrix);
}

// A segment's length: a power of two, from a chunk to a block. With scales, it is the longest that divides a group,
// or the shortest that covers a row that is one group.
template <class Math>
int segment_steps(const Matrix& matrix) {
  if (!scales_partial_sums<Math>(matrix)) return kDenseSegmentSteps;
  const int64_t size = matrix.block_columns, group = size < matrix.columns ? size & -size : matrix.columns;
  int steps = kChunkSteps;
  while (steps < kBlockSteps && steps * Math::kValues < group) steps *= 2;
  return steps;
}

MOE_INLINE Floats add_partial(Floats total, Floats partial, Floats scale) { return fma(partial, scale, total); }
// The same bits as with a scale of 1.
MOE_INLINE Floats add_partial(Floats total, Floats partial) { return partial + total; }

}  // namespace moe::cpu
