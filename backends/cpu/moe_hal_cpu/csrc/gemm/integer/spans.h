// Integer arithmetic for 4-bit and int8 weights: how inputs and codes are laid out. Start reading here.
//
// The depth is cut into *spans* of 32. A *segment* is one to four spans of an input row that are rounded to integers
// with one scale. Its products with the codes are summed exactly, in any order, and the segments' scaled sums are added
// in rising depth. So every kernel gives the same bits. NVFP4 has two scales in a span, so each *part* is summed alone.
//
//   inputs.h         rounds the input rows, to 16 bits or to 8
//   codes.h          each format's codes, as integers
//   encodings.h      the ways to multiply a span
//   shorts.h         two more, for sets with narrow dot products
//   matrix_tiles.h   and one for Arm's matrix instruction
//   choice.h         picks among them
//   microkernels.h   a few rows times streamed codes, and many rows times a panel
//   in_floats.h      what 16 bits cannot hold closely enough
//   product.h        divides the work among them
#pragma once

#include <algorithm>

#include "gemm/scales.h"
#include "simd/dot.h"

namespace moe::cpu {

constexpr int kSpanDepth = 32;
// A span of codes is this many vectors of bytes.
constexpr int kSpanSteps = 8;

// Inputs are packed in blocks of spans, one field after another, since rounding gives each span a lane.
constexpr int kBlockSpans = std::max(kLanes, 8);

// A span's fields. Those up to kLoss are set in the first span of a segment.
enum Field {
  kScale,     // What an integer product is worth. It is 0 in a wide span.
  kSum,       // Of the integers, as a float, for zero points.
  kStart,     // For each part and plane, what cancels the codes' offset.
  kLoss = 6,  // What rounding lost, as a multiple of the tolerance (inputs.h).
  kWide,      // In span i, the number of the row's i-th wide span.
  kInputs,    // The encoding's words.
};

// One span of a run of packed rows, each with kWords words of inputs.
template <int kWords>
struct SpanInputs {
  static constexpr int kRowWords = (kInputs + kWords) * kBlockSpans;
  const uint32_t* first;

  MOE_INLINE const uint32_t* at(int row, int field) const { return first + row * kRowWords + field * kBlockSpans; }
  MOE_INLINE Words word(int row, int field) const { return Words{} + *at(row, field); }
  MOE_INLINE Floats number(int row, int field) const { return splat(load<float>(at(row, field))); }
};

// Which scale groups a span has. A group is a power of two, or else the whole row.
class SpanGroups {
 public:
  explicit SpanGroups(const Matrix& matrix) {
    while (int64_t{kSpanDepth / 2} << shift_ < matrix.block_columns) shift_++;
  }

  // The group of a span's first or second half.
  MOE_INLINE uint64_t of(uint64_t span, int half = 0) const { return (2 * span + half) >> shift_; }
  // The spans that `groups` cover, as if the row went on to their end.
  Range spans_of(Range groups) const { return {(groups.begin << shift_) / 2, ceil_div(groups.end << shift_, 2)}; }

 private:
  int shift_ = 0;
};

// `GroupScales::gather`, with a scale of zero for the half that a last span may lack.
inline void gather_for_spans(const Matrix& matrix, Range columns, Range batch, int vectors, GroupScales& groups) {
  groups.gather(matrix, columns, batch, vectors, 1);
  if (batch.size() % 2) std::fill_n(groups.scales + batch.size() * vectors, vectors, Floats{});
}

// The sums of one input row and one vector of columns.
struct Totals {
  Floats value;
  Floats slack;  // Below zero, rounding to 16 bits may have cost `value` too much (inputs.h).
};

}  // namespace moe::cpu
