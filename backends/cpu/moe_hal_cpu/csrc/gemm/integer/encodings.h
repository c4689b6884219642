// The ways to multiply a span of integers by a span of codes. Those with the same kBits give the same sums. Each has:
//
//   kWords, kOperands                   the words in a span of one input row, and the vectors in one of a panel
//   kSpans, kParts                      the spans in a segment, and the parts in a span
//   kRows, kStreamedRows                the most rows in a tile of a panel's width, and the most that need no panel
//   encode(integers, offset, fields)    writes kInputs and kStart for kLanes spans, one to a lane
//   operand<Codes>(raw, index)          one of a span's operands, for an encoding that streams
//   prepare<Codes>(raw, operands)       writes a span of a panel, kTileVectors apart
//   Tile<rows, vectors>                 the sums of one part of a segment: `add` each span, then take each `total`
//
// `integers` are in the order of the codes: four for each step.
#pragma once

#include "gemm/integer/codes.h"
#include "gemm/integer/matrix_tiles.h"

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
template <int kPlanes, int kSegmentSpans = 1, int kSpanParts = 1>
struct BytePlanes {
  static constexpr int kBits = 8 * kPlanes, kWords = kSpanSteps * kPlanes, kOperands = kSpanSteps;
  static constexpr int kSpans = kSegmentSpans, kParts = kSpanParts, kPartSteps = kSpanSteps / kParts;
  static constexpr int kRows = (kRegisters == 32 ? 6 : 2) / kPlanes, kStreamedRows = kRegisters / 4 / kPlanes;
  using Inputs = SpanInputs<kWords>;

  MOE_INLINE static void encode(const Words (&integers)[kSpanDepth], int offset, SpanFields fields) {
    MOE_UNROLL
    for (int start = 0; start < kParts * kPlanes; start++) {
      const int part = start / kPlanes, plane = start % kPlanes;
      DotSums offsets = {};
#pragma GCC unroll 2
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; step++) {
        Words word = {};
        MOE_UNROLL
        for (int byte = 0; byte < 4; byte++) {
          const Words integer = integers[4 * step + byte];
          word |= ((plane ? (integer + 128) >> 8 : integer) & 0xFF) << 8 * byte;
        }
        fields.set(kInputs + plane * kSpanSteps + step, word);
        offsets = dot_step(offsets, Words{} + offset * 0x01010101u, word);
      }
      fields.set(kStart + start, -over_segment<kSpans>(offsets, [](DotSums a, DotSums b) { return a + b; }));
    }
  }

  template <class Codes>
  MOE_INLINE static Words operand(const Words* raw, int step) {
    return Codes::bytes(raw, step);
  }

  template <class Codes>
  MOE_INLINE static void prepare(const Words* raw, Words* operands) {
    MOE_UNROLL
    for (int step = 0; step < kSpanSteps; step++) operands[step * kTileVectors] = operand<Codes>(raw, step);
  }

  template <int kHeight, int kWidth>
  struct Tile {
    DotSums sums[kHeight * kPlanes][kWidth];

    MOE_INLINE Tile(Inputs inputs, int part) {
      MOE_UNROLL
      for (int line = 0; line < kHeight * kPlanes; line++) {
        const DotSums start = DotSums(inputs.word(line / kPlanes, kStart + part * kPlanes + line % kPlanes));
        MOE_UNROLL
        for (int v = 0; v < kWidth; v++) sums[line][v] = start;
      }
    }

    // operand(index, v) is a vector of codes.
    template <class Operand>
    MOE_INLINE void add(Inputs inputs, int part, Operand operand) {
      MOE_UNROLL
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; step++) {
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

}  // namespace moe::cpu
