// The one GEMM, and how it is cut up.
//
// Vector lanes run along the output's columns. A *step* broadcasts one 32-bit word of an input row and multiplies it
// into a vector of weights, so every output is a plain chain of steps in rising depth. Chains restart every block,
// or every scale group if that is shorter, and their sums are added in order. Nothing in that depends on the other
// rows, the tile's height or the thread, which is what makes a token's bits the same in any batch.
//
// Weights are read where they lie. For many rows, a block of them is transposed as raw words, and decoded once into a
// *panel* in the L1 cache. A few rows need no panel (gemm/stream_*.h).
#pragma once

#include "simd/line.h"

namespace moe::cpu {

constexpr int kTileVectors = 4;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileRows = 6;
constexpr int kBlockSteps = 128;
// A dense panel is written as often as it is read, so it is kept to 16 KiB of the L1 cache: a block, or half of one.
constexpr int kDenseSteps = kLanes == 16 ? kBlockSteps / 2 : kBlockSteps;
constexpr int kChunkSteps = 8;  // The unit of the inner loops. Depths are padded with zeros to whole chunks.
constexpr int kBlockChunks = kBlockSteps / kChunkSteps;

// One fp32 value to a word.
struct FloatMath {
  static constexpr int kValues = 1;
  static constexpr DType kDType = DType::kFloat32;
  MOE_INLINE static Floats step(Words a, Words b, Floats sum) { return fma(Floats(a), Floats(b), sum); }
  // As a float, so that AVX-512 can make it part of the multiplication.
  MOE_INLINE static Words broadcast(const uint32_t* word) { return Words(splat(load<float>(word))); }
};

#ifdef MOE_HAS_BF16_PAIRS
// Two bf16 values to a word, for twice the products in an instruction. Sums are still fp32.
struct PairMath {
  static constexpr int kValues = 2;
  static constexpr DType kDType = DType::kBfloat16;
  MOE_INLINE static Floats step(Words a, Words b, Floats sum) { return dot_pairs(a, b, sum); }
  MOE_INLINE static Words broadcast(const uint32_t* word) { return Words{} + *word; }
  // Drops the low 16 bits of each.
  MOE_INLINE static Words pair(Words low, Words high) { return low >> 16 | (high & 0xFFFF0000); }
};
#endif

// Calls body(math) with the arithmetic for input rows of this type.
template <class Body>
MOE_INLINE auto with_math([[maybe_unused]] DType rows, Body body) {
#ifdef MOE_HAS_BF16_PAIRS
  if (rows == DType::kBfloat16) return body(PairMath{});
#endif
  return body(FloatMath{});
}

// The words in one staged row of this depth.
inline int64_t padded_steps(DType rows, int64_t depth) {
  return with_math(rows, [&](auto math) { return round_up(ceil_div(depth, math.kValues), kBlockSteps); });
}

}  // namespace moe::cpu
