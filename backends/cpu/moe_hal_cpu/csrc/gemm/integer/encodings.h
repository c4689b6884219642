// The ways to multiply a span of integers by a span of codes. Those with the same kBits give the same sums. Each has:
//
//   kWords, kOperands                   the words in a span of one input row, and the vectors in one of a panel
//   kSpans                              the spans in a segment
//   kRows                               the most rows in a tile of a panel's width
//   encode(integers, offset, fields)    writes kInputs and kStart for kLanes spans, one to a lane
//   prepare(codes, operands)            writes a span of a panel, kTileVectors apart
//   Tile<rows, vectors>                 a segment's sums: `add` each span, then take each `total`
#pragma once

#include "gemm/integer/matrix_tiles.h"
#include "gemm/integer/spans.h"

namespace moe::cpu {

// The fields of kLanes neighbouring spans.
struct SpanFields {
  uint32_t* first;

  template <class Vector>
  MOE_INLINE void set(int field, Vector values) const {
    store(first + field * kBlockSpans, values);
  }
};

// Gives each lane the combination of its segment's lanes.
template <int kSpans, class Vector, class Combine>
MOE_INLINE Vector over_segment(Vector values, Combine combine) {
  for (int distance = 1; distance < kSpans; distance *= 2) {
    values = combine(values, Vector(permute(Floats(values), Words(lane_numbers() ^ distance))));
  }
  return values;
}

// An integer is one signed byte, or two: 256 times that of the high *plane*, plus that of the low one.
template <int kPlanes, int kSegmentSpans = 1>
struct BytePlanes {
  static constexpr int kBits = 8 * kPlanes, kWords = kSpanSteps * kPlanes, kOperands = kSpanSteps;
  static constexpr int kSpans = kSegmentSpans, kRows = (kRegisters == 32 ? 6 : 2) / kPlanes;
  using Inputs = SpanInputs<kWords>;

  MOE_INLINE static void encode(const Words (&integers)[kSpanDepth], int offset, SpanFields fields) {
    MOE_UNROLL
    for (int plane = 0; plane < kPlanes; plane++) {
      DotSums offsets = {};
#pragma GCC unroll 2
      for (int step = 0; step < kSpanSteps; step++) {
        Words word = {};
        MOE_UNROLL
        for (int byte = 0; byte < 4; byte++) {
          const Words integer = integers[step / 2 * 8 + step % 2 + 2 * byte];
          word |= ((plane ? (integer + 128) >> 8 : integer) & 0xFF) << 8 * byte;
        }
        fields.set(kInputs + plane * kSpanSteps + step, word);
        offsets = dot_step(offsets, Words{} + offset * 0x01010101u, word);
      }
      fields.set(kStart + plane, -over_segment<kSpans>(offsets, [](DotSums a, DotSums b) { return a + b; }));
    }
  }

  template <class Codes>
  MOE_INLINE static void prepare(const SpanCodes<Codes>& codes, Words* operands) {
    MOE_UNROLL
    for (int step = 0; step < kSpanSteps; step++) operands[step * kTileVectors] = codes.step(step);
  }

  template <int kHeight, int kWidth>
  struct Tile {
    DotSums sums[kHeight * kPlanes][kWidth];

    MOE_INLINE explicit Tile(Inputs inputs) {
      MOE_UNROLL
      for (int line = 0; line < kHeight * kPlanes; line++) {
        const DotSums start = DotSums(inputs.word(line / kPlanes, kStart + line % kPlanes));
        MOE_UNROLL
        for (int v = 0; v < kWidth; v++) sums[line][v] = start;
      }
    }

    // operand(step, v) is a vector of codes.
    template <class Operand>
    MOE_INLINE void add(Inputs inputs, Operand operand) {
      MOE_UNROLL
      for (int step = 0; step < kSpanSteps; step++) {
        Words codes[kWidth];
        MOE_UNROLL
        for (int v = 0; v < kWidth; v++) codes[v] = opaque(operand(step, v));
        MOE_UNROLL
        for (int line = 0; line < kHeight * kPlanes; line++) {
          const auto input = dot_input(inputs.at(line / kPlanes, kInputs + line % kPlanes * kSpanSteps + step));
          MOE_UNROLL
          for (int v = 0; v < kWidth; v++) sums[line][v] = dot_step(sums[line][v], codes[v], input);
        }
      }
    }

    MOE_INLINE Ints total(int row, int v) const {
      const Ints low = dot_total<1>(sums[row * kPlanes][v]);
      return kPlanes == 1 ? low : low + dot_total<256>(sums[row * kPlanes + kPlanes - 1][v]);
    }
  };
};

#ifdef MOE_HAS_SHORT_DOTS
// 16-bit integers, with half the multiplications, by Winograd's inner product:
//
//   x·v + y·w = (x + w)(y + v) - x·y - v·w
//
// The last two terms belong to the row and to the column, so each is summed once and shared. That takes about as many
// instructions as plain products do, but Zen 1 and 2 have one multiplier to three adders. The sums wrap around, and end
// exact.
struct WinogradShorts {
  static constexpr int kBits = 16, kWords = 2 * kSpanSteps, kOperands = 2 * kSpanSteps + 1;
  static constexpr int kSpans = 1, kRows = 2;
  using Inputs = SpanInputs<kWords>;

  MOE_INLINE static void encode(const Words (&integers)[kSpanDepth], int offset, SpanFields fields) {
    Words start = {};
#pragma GCC unroll 2
    for (int step = 0; step < kSpanSteps; step++) {
      Words pairs[2];
      MOE_UNROLL
      for (int half = 0; half < 2; half++) {
        const Words* const low = integers + step / 2 * 8 + step % 2 + 2 * half;
        pairs[half] = (low[0] & 0xFFFF) | low[4] << 16;
        fields.set(kInputs + 2 * step + half, pairs[half]);
        start -= dot_shorts(pairs[half], Words{} + offset * 0x00010001u);
      }
      start -= dot_shorts(pairs[0], pairs[1]);
    }
    fields.set(kStart, start);
  }

  template <class Codes>
  MOE_INLINE static void prepare(const SpanCodes<Codes>& codes, Words* operands) {
    Words shared = {};
    MOE_UNROLL
    for (int step = 0; step < kSpanSteps; step++) {
      // A multiplication takes the odd bytes, since on Zen 1 shifts and stores wait for one pipe.
      const Words bytes = codes.step(step), even = bytes & 0x00FF00FF, odd = dot_bytes(bytes, Words{} + 0x01000100);
      operands[2 * step * kTileVectors] = even, operands[(2 * step + 1) * kTileVectors] = odd;
      shared = opaque(shared - dot_shorts(even, odd));
    }
    operands[2 * kSpanSteps * kTileVectors] = shared;
  }

  template <int kHeight, int kWidth>
  struct Tile {
    Inputs inputs;
    Words sums[kHeight][kWidth];

    MOE_INLINE explicit Tile(Inputs inputs) : inputs(inputs) {}

    // A segment is one span.
    template <class Operand>
    MOE_INLINE void add(Inputs, Operand operand) {
      MOE_UNROLL
      for (int i = 0; i < kHeight * kWidth; i++) {
        sums[i / kWidth][i % kWidth] = opaque(inputs.word(i / kWidth, kStart) + operand(2 * kSpanSteps, i % kWidth));
      }
      MOE_UNROLL
      for (int step = 0; step < kSpanSteps; step++) {
        UnsignedShorts x[kHeight], y[kHeight];
        MOE_UNROLL
        for (int row = 0; row < kHeight; row++) {
          x[row] = UnsignedShorts(inputs.word(row, kInputs + 2 * step));
          y[row] = UnsignedShorts(inputs.word(row, kInputs + 2 * step + 1));
        }
        MOE_UNROLL
        for (int v = 0; v < kWidth; v++) {
          const UnsignedShorts even = UnsignedShorts(opaque(operand(2 * step, v)));
          const UnsignedShorts odd = UnsignedShorts(opaque(operand(2 * step + 1, v)));
          MOE_UNROLL
          for (int row = 0; row < kHeight; row++) {
            sums[row][v] = opaque(sums[row][v] + dot_shorts(Words(x[row] + odd), Words(y[row] + even)));
          }
        }
      }
    }

    MOE_INLINE Ints total(int row, int v) const { return Ints(sums[row][v]); }
  };
};
#endif

// The encoding that gives the sums of `Planes` most quickly from a panel.
template <class Planes>
#if defined(__ARM_FEATURE_MATMUL_INT8)
using ForManyRows = MatrixTiles<Planes>;
#elif defined(MOE_HAS_SHORT_DOTS)
using ForManyRows = std::conditional_t<Planes::kBits == 16, WinogradShorts, Planes>;
#else
using ForManyRows = Planes;
#endif

// With 8 bits and long groups, a segment is as long as its sums can hold.
using LongBytes = BytePlanes<1, kNarrowDots ? 2 : 4>;

// The most rows that are streamed. More repay a panel.
constexpr int most_streamed_rows(int bits) { return (kRegisters == 32 ? 64 : 32) / bits; }

// Calls body(encoding) with the quickest one for this many rows.
template <class Body>
MOE_INLINE void with_encoding(int bits, int rows, const Matrix& matrix, Body body) {
  const auto by_rows = [&](auto planes) {
    rows <= most_streamed_rows(bits) ? body(planes) : body(ForManyRows<decltype(planes)>{});
  };
  if (bits == 16) return by_rows(BytePlanes<2>{});
  1 << group_shift(matrix) < LongBytes::kSpans ? by_rows(BytePlanes<1>{}) : by_rows(LongBytes{});
}

}  // namespace moe::cpu
