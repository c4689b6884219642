// Input rows, rounded to integers.
//
// With 8 bits, a segment's largest value becomes 127.
//
// With 16 bits, a segment is one span and its scale a power of two, so most bf16 and fp16 values stay exact. Only those
// far below the span's largest are rounded. That is harmless unless the large ones meet zero weights, so each result is
// proved afterwards. With `r` for what rounding takes from an input `x`:
//
//   error ≤ Σ over spans of (Σ |r|) · (the largest code) · |scale|
//   Σ |x·w| ≥ Σ over spans of |the span's scaled sum|
//
// The kernels add up the second, less the first over the tolerance, as the *slack*. If that is not negative, the error
// is less than rounding each weight to the input's type might cause. If it is, the result is made again in floats.
//
// A span that is likely to use up the slack, or that holds NaN or infinity, is *wide*. It is left out of the integer
// sums from the start, and multiplied in floats.
#pragma once

#include "gemm/integer/choice.h"

namespace moe::cpu {

struct RoundedRows {
  uint32_t* words;
  int32_t* wide_counts;  // For each row.
  int rows, row_words;   // Of one block.
  int64_t spans;

  static constexpr int64_t most_words(int64_t rows, int64_t depth) {
    return rows * ceil_div(depth, kSpanDepth * kBlockSpans) * SpanInputs<2 * kSpanSteps>::kRowWords;
  }

  MOE_INLINE uint32_t* at(int row, uint64_t span, int field = 0) const {
    return words + (span / kBlockSpans * rows + row) * row_words + field * kBlockSpans + span % kBlockSpans;
  }
};

// Packs `to.rows` rows for these weights. Returns what `has_tiny_input` would.
bool round_rows(const RoundedRows& to, const Line* inputs, int bits, const Matrix& matrix);

}  // namespace moe::cpu
