// Integer arithmetic for 4-bit weights: how inputs and codes are laid out. Start reading here.
//
// The depth is cut into *spans* of 32, which is 16 bytes of a weight row. A *segment* is one to four spans of an input
// row that are rounded to integers with one scale. Its products with the codes are summed exactly, in any order, and
// the segments' scaled sums are added in rising depth. So every kernel gives the same bits.
//
//   inputs.h         rounds the input rows, to 16 bits or to 8
//   encodings.h      the ways to multiply a span
//   matrix_tiles.h   one more, for Arm's matrix instruction
//   microkernels.h   a few rows times streamed codes, and many rows times a panel
//   in_floats.h      what 16 bits cannot hold closely enough
//   product.h        divides the work among them
#pragma once

#include <algorithm>

#include "gemm/matrix.h"
#include "simd/dot.h"

namespace moe::cpu {

constexpr int kSpanDepth = 32, kSpanBytes = 16;
// A span of codes is this many vectors of bytes. Vector 2j has the even depths of word j, and vector 2j + 1 the odd.
constexpr int kSpanSteps = 8;

// Inputs are packed in blocks of spans, one field after another, since rounding gives each span a lane.
constexpr int kBlockSpans = std::max(kLanes, 8);

// A span's fields. Those up to kLoss are set in the first span of a segment.
enum Field {
  kScale,     // What an integer product is worth. It is 0 in a wide span.
  kSum,       // Of the integers, as a float, for zero points.
  kStart,     // For each plane, what cancels the codes' offset.
  kLoss = 4,  // What rounding lost, as a multiple of the tolerance (inputs.h).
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

// Codes as unsigned bytes: a code's value is kUnit * (byte - kOffset), and at most kUnit * kReach in size.
struct Int4Bytes {
  static constexpr int kOffset = 8, kReach = 8;
  static constexpr float kUnit = 1;
  MOE_INLINE static Words of(Words nibbles) { return nibbles; }
};

struct Fp4Bytes {
  static constexpr int kOffset = 12, kReach = 12;
  static constexpr float kUnit = 0.5f;
  MOE_INLINE static Words of(Words nibbles) {
    static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_nibbles(kTable, nibbles);
  }
};

// Calls body(codes) with the bytes of a 4-bit format.
template <class Body>
MOE_INLINE auto with_code_bytes(Format format, Body body) {
  switch (format) {
    case Format::kInt4:
      return body(Int4Bytes{});
    case Format::kMxfp4:
      return body(Fp4Bytes{});
    case Format::kDense:
    case Format::kFp8:
      break;
  }
  std::abort();
}

// One span of kLanes weight rows.
template <class Codes>
struct SpanCodes {
  Words raw[4];

  MOE_INLINE Words step(int step) const {
    const Words word = raw[step / 2];
    return Codes::of((step % 2 ? Words(UnsignedShorts(word) >> 4) : word) & 0x0F0F0F0F);
  }
};

// Like `load_quads`, at an edge of the matrix too. What it lacks reads as zero.
inline void load_span(const Matrix& matrix, int64_t row, int64_t span, Words (&raw)[4]) {
  const int64_t bytes = std::min<int64_t>(matrix.columns / 2 - span * kSpanBytes, kSpanBytes);
  char padded[kLanes][kSpanBytes];
  const char* from = padded[0];
  int64_t stride = kSpanBytes;
  if (bytes == kSpanBytes && row + kLanes <= matrix.rows) {
    from = matrix.data.at(row, span * kSpanBytes), stride = matrix.data.row_stride;
  } else {
    std::memset(padded, 0, sizeof padded);
    for (int64_t lane = 0; lane < lanes_for(matrix.rows - row); lane++) {
      std::memcpy(padded[lane], matrix.data.at(row + lane, span * kSpanBytes), bytes);
    }
  }
  load_quads(from, stride, raw);
}

// A span's scale group is its number shifted right by this. A group is a power of two, or else the whole row.
inline int group_shift(const Matrix& matrix) {
  int shift = 0;
  while (int64_t{kSpanDepth} << shift < matrix.block_columns) shift++;
  return shift;
}

// The sums of one input row and one vector of columns.
struct Totals {
  Floats value;
  Floats slack;  // Below zero, rounding to 16 bits may have cost `value` too much (inputs.h).
};

}  // namespace moe::cpu
