// The encodings (encodings.h) that multiply 16-bit values, for instruction sets with narrow dot products.
//
// A step's bytes become two operands: the even bytes, and then the odd. Its four integers are paired to match.
#pragma once

#include "gemm/integer/encodings.h"

#ifdef MOE_HAS_NARROW_DOTS
namespace moe::cpu {

MOE_INLINE Words pair_of_integers(const Words* integers, int step, int odd) {
  return (integers[4 * step + odd] & 0xFFFF) | integers[4 * step + odd + 2] << 16;
}

// For int8, whose products would overflow a narrow dot product's sums.
template <int kInputBits, int kSegmentSpans = 1>
struct PlainShorts {
  static constexpr int kBits = kInputBits, kWords = 2 * kSpanSteps, kOperands = kWords;
  static constexpr int kSpans = kSegmentSpans, kParts = 1;
  static constexpr int kRows = kRegisters == 32 ? 6 : 2, kStreamedRows = 4;
  using Inputs = SpanInputs<kWords>;

  MOE_INLINE static void encode(const Words (&integers)[kSpanDepth], int, SpanFields fields) {
#pragma GCC unroll 2
    for (int word = 0; word < kWords; word++)
      fields.set(kInputs + word, pair_of_integers(integers, word / 2, word % 2));
  }

  template <class Codes>
  MOE_INLINE static Words operand(const Words* raw, int index) {
    const Words bytes = Codes::bytes(raw, index / 2);
    return index % 2 ? Words(Shorts(bytes) >> 8) : signed_even_bytes(bytes);
  }

  template <class Codes>
  MOE_INLINE static void prepare(const Words* raw, Words* operands) {
    MOE_UNROLL
    for (int index = 0; index < kOperands; index++) operands[index * kTileVectors] = operand<Codes>(raw, index);
  }

  template <int kHeight, int kWidth>
  struct Tile {
    Words sums[kHeight][kWidth] = {};

    MOE_INLINE Tile(Inputs, int) {}

    template <class Operand>
    MOE_INLINE void add(Inputs inputs, int, Operand operand) {
      MOE_UNROLL
      for (int index = 0; index < kOperands; index++) {
        Words codes[kWidth];
        MOE_UNROLL
        for (int v = 0; v < kWidth; v++) codes[v] = opaque(operand(index, v));
        MOE_UNROLL
        for (int row = 0; row < kHeight; row++) {
          const Words input = inputs.word(row, kInputs + index);
          MOE_UNROLL
          for (int v = 0; v < kWidth; v++) sums[row][v] = opaque(sums[row][v] + dot_shorts(codes[v], input));
        }
      }
    }

    MOE_INLINE Ints total(int row, int v) const { return Ints(sums[row][v]); }
  };
};

#ifdef MOE_PREFERS_WINOGRAD
// Half the multiplications, by Winograd's inner product:
//
//   x·v + y·w = (x + w)(y + v) - x·y - v·w
//
// The last two terms belong to the row and to the column, so each is summed once and shared. That takes about as many
// instructions as plain products do, but Zen 1 and 2 have one multiplier to three adders. The sums wrap around, and end
// exact. An integer is at most 127 · 257 in size, so adding a code to it fits 16 bits.
template <int kInputBits, int kSegmentSpans, int kSpanParts>
struct WinogradShorts {
  static constexpr int kBits = kInputBits, kWords = 2 * kSpanSteps, kOperands = kWords + kSpanParts;
  static constexpr int kSpans = kSegmentSpans, kParts = kSpanParts, kPartSteps = kSpanSteps / kParts, kRows = 2;
  using Inputs = SpanInputs<kWords>;

  MOE_INLINE static void encode(const Words (&integers)[kSpanDepth], int offset, SpanFields fields) {
    for (int part = 0; part < kParts; part++) {
      Words start = {};
#pragma GCC unroll 2
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; step++) {
        Words pairs[2];
        MOE_UNROLL
        for (int odd = 0; odd < 2; odd++) {
          pairs[odd] = pair_of_integers(integers, step, odd);
          fields.set(kInputs + 2 * step + odd, pairs[odd]);
          start -= dot_shorts(pairs[odd], Words{} + offset * 0x00010001u);
        }
        start -= dot_shorts(pairs[0], pairs[1]);
      }
      fields.set(kStart + part, start);
    }
  }

  template <class Codes>
  MOE_INLINE static void prepare(const Words* raw, Words* operands) {
    Words shared[kParts] = {};
    MOE_UNROLL
    for (int step = 0; step < kSpanSteps; step++) {
      // A multiplication takes the odd bytes, since on Zen 1 shifts and stores wait for one pipe. Only int8 has signs.
      const Words bytes = Codes::bytes(raw, step), odd = dot_bytes(Words{} + 0x01000100, bytes);
      const Words even = Codes::kOffset ? bytes & 0x00FF00FF : signed_even_bytes(bytes);
      operands[2 * step * kTileVectors] = even, operands[(2 * step + 1) * kTileVectors] = odd;
      shared[step / kPartSteps] = opaque(shared[step / kPartSteps] - dot_shorts(even, odd));
    }
    MOE_UNROLL
    for (int part = 0; part < kParts; part++) operands[(kWords + part) * kTileVectors] = shared[part];
  }

  template <int kHeight, int kWidth>
  struct Tile {
    Words sums[kHeight][kWidth] = {};

    MOE_INLINE Tile(Inputs, int) {}

    template <class Operand>
    MOE_INLINE void add(Inputs inputs, int part, Operand operand) {
      MOE_UNROLL
      for (int i = 0; i < kHeight * kWidth; i++) {
        Words& sum = sums[i / kWidth][i % kWidth];
        sum = opaque(sum + inputs.word(i / kWidth, kStart + part) + operand(kWords + part, i % kWidth));
      }
      MOE_UNROLL
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; step++) {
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

}  // namespace moe::cpu
#endif
