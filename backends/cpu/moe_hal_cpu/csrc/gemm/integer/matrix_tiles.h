// The encoding (encodings.h) for many rows on Arm's i8mm, where `smmla` does the work of two dot products.
//
// It multiplies two *lines* of inputs by two columns of codes, over two steps. A line is one plane of one row.
#pragma once

#include "gemm/integer/spans.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
namespace moe::cpu {

// The integers and the sums of `Planes`, in another order.
template <class Planes>
struct MatrixTiles : Planes {
  static constexpr int kPlanes = Planes::kBits / 8;
  using Inputs = typename Planes::Inputs;

  // Each square of four fields by four spans is transposed, so that a span's steps lie side by side.
  template <class Fields>
  MOE_INLINE static void encode(const Words (&integers)[kSpanDepth], int offset, Fields fields) {
    Planes::encode(integers, offset, fields);
    for (int field = kInputs; field < kInputs + Planes::kWords; field += kLanes) {
      Words spans[kLanes];
      load_transposed(reinterpret_cast<char*>(fields.first + field * kBlockSpans), 4 * kBlockSpans, spans, 1);
      MOE_UNROLL
      for (int span = 0; span < kLanes; span++) fields.set(field + span, spans[span]);
    }
  }

  // A line's words for an even step and the next. Squares are aligned, so the address tells the span's place in one.
  MOE_INLINE static uint32x2_t two_steps(Inputs inputs, int line, int step) {
    const int64_t span = reinterpret_cast<uintptr_t>(inputs.first) / 4 % kLanes;
    const Inputs moved{inputs.first + span * (kBlockSpans - 1)};
    const int word = line % kPlanes * kSpanSteps + step;
    return load<uint32x2_t>(moved.at(line / kPlanes, kInputs + word - word % kLanes) + word % kLanes);
  }

  // Two steps of four columns become two steps of the first two columns, and then of the last two.
  template <class Codes>
  MOE_INLINE static void prepare(const Words* raw, Words* operands) {
    MOE_UNROLL
    for (int step = 0; step < kSpanSteps; step += 2) {
      operands[step * kTileVectors] = vzip1q_u32(Codes::bytes(raw, step), Codes::bytes(raw, step + 1));
      operands[(step + 1) * kTileVectors] = vzip2q_u32(Codes::bytes(raw, step), Codes::bytes(raw, step + 1));
    }
  }

  template <int kHeight, int kWidth>
  struct Tile {
    static constexpr int kLines = kHeight * kPlanes, kPairs = (kLines + 1) / 2;
    // Two columns of a pair's first line, then the same two of its second.
    Ints sums[kPairs][2 * kWidth];

    // half(line) for both of a pair's lines. An odd last line is paired with itself.
    template <class Half>
    MOE_INLINE static Words for_pair(int pair, Half half) {
      return vcombine_u32(half(2 * pair), half(std::min(2 * pair + 1, kLines - 1)));
    }

    MOE_INLINE Tile(Inputs inputs, int part) {
      MOE_UNROLL
      for (int pair = 0; pair < kPairs; pair++) {
        const Words start = for_pair(pair, [&](int line) {
          return vld1_dup_u32(inputs.at(line / kPlanes, kStart + part * kPlanes + line % kPlanes));
        });
        MOE_UNROLL
        for (int i = 0; i < 2 * kWidth; i++) sums[pair][i] = Ints(start);
      }
    }

    template <class Operand>
    MOE_INLINE void add(Inputs inputs, int part, Operand operand) {
      MOE_UNROLL
      for (int step = part * Planes::kPartSteps; step < (part + 1) * Planes::kPartSteps; step += 2) {
        int8x16_t lines[kPairs];
        MOE_UNROLL
        for (int pair = 0; pair < kPairs; pair++) {
          lines[pair] = int8x16_t(for_pair(pair, [&](int line) { return two_steps(inputs, line, step); }));
        }
        MOE_UNROLL
        for (int i = 0; i < 2 * kWidth; i++) {
          const int8x16_t codes = int8x16_t(opaque(operand(step + i % 2, i / 2)));
          MOE_UNROLL
          for (int pair = 0; pair < kPairs; pair++) sums[pair][i] = vmmlaq_s32(sums[pair][i], lines[pair], codes);
        }
      }
    }

    MOE_INLINE Words line_total(int line, int v) const {
      const uint64x2_t left = uint64x2_t(sums[line / 2][2 * v]), right = uint64x2_t(sums[line / 2][2 * v + 1]);
      return Words(line % 2 ? vzip2q_u64(left, right) : vzip1q_u64(left, right));
    }

    MOE_INLINE Ints total(int row, int v) const {
      return Ints(kPlanes == 1 ? line_total(row, v) : line_total(2 * row, v) + 256 * line_total(2 * row + 1, v));
    }
  };
};

}  // namespace moe::cpu
#endif
