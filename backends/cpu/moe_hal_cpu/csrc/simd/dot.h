// What integer arithmetic needs from an instruction set:
//
//   DotSums                          a running sum for each 32-bit lane, which wraps around
//   dot_step(sums, codes, inputs)    adds each lane's four products of a code, below 32, and a signed byte
//   dot_total<factor>(sums)          each lane's sum, times `factor`
//   look_up_nibbles(table, nibbles)  table[nibble] in each byte
//   load_quads(from, stride, words)  four words of each of kLanes rows; lane i comes from row i
//
// With kNarrowDots, a lane's sum is kept as two 16-bit halves, each with two of a step's products.
#pragma once

#include "simd/vector.h"

namespace moe::cpu {

using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

constexpr bool kNarrowDots = true;
using DotSums = UnsignedShorts;

#if defined(__AVX2__) && !defined(__AVX512F__)
MOE_INLINE DotSums dot_step(DotSums sums, Words codes, Words inputs) {
  // Hidden, or GCC would reorder a chain of these additions, and spill the products.
  return DotSums(opaque(Words(sums + DotSums(dot_bytes(codes, inputs)))));
}

#define MOE_HAS_SHORT_DOTS
// In each lane, the sum of two products of signed 16-bit values.
MOE_INLINE Words dot_shorts(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

template <int kFactor>
MOE_INLINE Ints dot_total(DotSums sums) {
  return Ints(dot_shorts(Words(sums), Words{} + kFactor * 0x00010001u));
}

MOE_INLINE Words look_up_nibbles(const uint8_t (&table)[16], Words nibbles) {
  return permute_bytes(Words(_mm256_broadcastsi128_si256(load<__m128i>(table))), nibbles);
}

MOE_INLINE void load_quads(const char* from, int64_t stride, Words (&words)[4]) {
  __m256i rows[4];
  MOE_UNROLL
  for (int row = 0; row < 4; row++) {
    rows[row] = _mm256_set_m128i(load<__m128i>(from + (row + 4) * stride), load<__m128i>(from + row * stride));
  }
  for_word_squares(rows, 0, [&](int word, Words found) __attribute__((always_inline)) { words[word] = found; });
}
#else
MOE_INLINE DotSums dot_step(DotSums sums, Words codes, Words inputs) {
  const DotSums even = DotSums(Shorts(DotSums(inputs) << 8) >> 8), odd = DotSums(Shorts(inputs) >> 8);
  return sums + (DotSums(codes) & 0xFF) * even + (DotSums(codes) >> 8) * odd;
}

template <int kFactor>
MOE_INLINE Ints dot_total(DotSums sums) {
  return ((Ints(Words(sums) << 16) >> 16) + (Ints(sums) >> 16)) * kFactor;
}

MOE_INLINE Words look_up_nibbles(const uint8_t (&table)[16], Words nibbles) {
  Bytes bytes = Bytes(nibbles);
  for (int i = 0; i < kVectorBytes; i++) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

MOE_INLINE void load_quads(const char* from, int64_t stride, Words (&words)[4]) {
  Words rows[kLanes] = {}, columns[kLanes];
  MOE_UNROLL
  for (int row = 0; row < kLanes; row++) std::memcpy(rows + row, from + row * stride, 16);
  load_transposed(reinterpret_cast<const char*>(rows), kVectorBytes, columns, 1);
  MOE_UNROLL
  for (int word = 0; word < 4; word++) words[word] = columns[word];
}
#endif

}  // namespace moe::cpu
