// The GEMM's tile sizes and arithmetic. Start reading here.
//
// Vector lanes run along the output's columns. The depth, which is the axis that is summed over, is measured in:
//
//   step      one 32-bit word of an input row, broadcast and multiplied into a vector of weights
//   chunk     kChunkSteps steps, the unit of the inner loops
//   segment   the steps that share a partial sum (gemm/summation.h)
//   block     kBlockSteps steps, the unit in which inputs and weights are packed
//
// Weights are never repacked ahead of time. They are transposed as they are read, a *square* of kLanes by kLanes words
// at a time. gemm/product.cpp picks one of four kernels, which all give the same bits:
//
//   microkernel.h         many rows, times a *panel*: a block of weights, decoded once into the L1 cache
//   stream_dense.h        a few rows, times dense weights
//   stream_codes.h        a few rows, times quantised weights
//   stream_transposed.h   a few rows, times dense weights that are contiguous along the output
//
// scaled_panels.h serves weights whose scales change within a segment, and integer/ most with 4-bit or int8 codes.
#pragma once

#include "simd/line.h"

namespace moe::cpu {

constexpr int kTileVectors = 4;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileRows = 6;
constexpr int kBlockSteps = 128;
constexpr int kChunkSteps = 8;  // Depths are padded with zeros to whole chunks.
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
  MOE_INLINE static Words broadcast(const uint32_t* word) { return broadcast_pair(word); }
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

// The words in one packed row of this depth.
inline int64_t padded_steps(DType rows, int64_t depth) {
  return with_math(rows, [&](auto math) { return round_up(ceil_div(depth, math.kValues), kBlockSteps); });
}

}  // namespace moe::cpu
