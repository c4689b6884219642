// What integer arithmetic needs from an instruction set:
//
//   DotSums                          a running sum for each 32-bit lane, which wraps around
//   dot_step(sums, codes, inputs)    adds each lane's four products of a code and a signed byte
//   dot_input(word)                  the same four signed bytes for every lane, as `inputs`
//   dot_total<factor>(sums)          each lane's sum, times `factor`
//   look_up_nibbles(table, nibbles)  table[nibble] in each byte
//   load_quads(from, stride, words)  four words of each of kLanes rows; lane i comes from row i
//
// A code is an unsigned byte, or with kSignedDots a signed one. With kNarrowDots it is below 32, since a lane's sum is
// kept as two 16-bit halves, each with two of a step's products. Those sets multiply larger codes in 16 bits:
//
//   dot_shorts(a, b)                 in each lane, the sum of two products of signed 16-bit values
//   signed_even_bytes(words)         the low byte of each 16 bits, with its sign extended
#pragma once

#include "simd/vector.h"

namespace moe::cpu {

using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

#if defined(__AVXVNNI__) || defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kNarrowDots = false;
using DotSums = Words;

MOE_INLINE DotSums dot_step(DotSums sums, Words codes, Words inputs) {
#if defined(__AVX512VNNI__)
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
#elif defined(__AVXVNNI__)
  return Words(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(inputs)));
#else
  return Words(vdotq_s32(Ints(sums), int8x16_t(codes), int8x16_t(inputs)));
#endif
}

template <int kFactor>
MOE_INLINE Ints dot_total(DotSums sums) {
  return Ints(sums * kFactor);
}
#else
#define MOE_HAS_NARROW_DOTS
constexpr bool kNarrowDots = true;
using DotSums = UnsignedShorts;

#ifdef __AVX2__
MOE_INLINE DotSums dot_step(DotSums sums, Words codes, Words inputs) {
  // Hidden, or GCC would reorder a chain of these additions, and spill the products.
  return DotSums(opaque(Words(sums + DotSums(dot_bytes(codes, inputs)))));
}

template <int kFactor>
MOE_INLINE Ints dot_total(DotSums sums) {
  return Ints(dot_shorts(Words(sums), Words{} + kFactor * 0x00010001u));
}

// One instruction, where shifts would take two.
MOE_INLINE Words signed_even_bytes(Words bytes) { return dot_bytes(Words{} + 0x00010001, bytes); }

#ifndef __AVX512F__
#define MOE_PREFERS_WINOGRAD
#endif
#else
MOE_INLINE Words signed_even_bytes(Words bytes) { return Words(Shorts(DotSums(bytes) << 8) >> 8); }

MOE_INLINE Words dot_shorts(Words a, Words b) {
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) + Words((Ints(a) >> 16) * (Ints(b) >> 16));
}

MOE_INLINE DotSums dot_step(DotSums sums, Words codes, Words inputs) {
  const DotSums even = DotSums(signed_even_bytes(inputs)), odd = DotSums(Shorts(inputs) >> 8);
  return sums + (DotSums(codes) & 0xFF) * even + (DotSums(codes) >> 8) * odd;
}

template <int kFactor>
MOE_INLINE Ints dot_total(DotSums sums) {
  return ((Ints(Words(sums) << 16) >> 16) + (Ints(sums) >> 16)) * kFactor;
}
#endif
#endif

#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kSignedDots = true;

struct FirstLane {
  Words words;
};

MOE_INLINE FirstLane dot_input(const uint32_t* word) { return {load_first_lane(word)}; }
MOE_INLINE DotSums dot_step(DotSums sums, Words codes, FirstLane input) {
  return Words(vdotq_laneq_s32(Ints(sums), int8x16_t(codes), int8x16_t(input.words), 0));
}
#else
constexpr bool kSignedDots = false;

MOE_INLINE Words dot_input(const uint32_t* word) { return Words{} + *word; }
#endif

MOE_INLINE Words look_up_nibbles(const uint8_t (&table)[16], Words nibbles) {
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
#elif defined(__AVX2__)
  return permute_bytes(Words(_mm256_broadcastsi128_si256(load<__m128i>(table))), nibbles);
#elif defined(__aarch64__)
  return permute_bytes(load<Words>(table), nibbles);
#else
  Bytes bytes = Bytes(nibbles);
  for (int i = 0; i < kVectorBytes; i++) bytes[i] = table[bytes[i]];
  return Words(bytes);
#endif
}

MOE_INLINE void load_quads(const char* from, int64_t stride, Words* words) {
#ifdef __AVX2__
  decltype(load_every_fourth(from, stride)) rows[4];
  MOE_UNROLL
  for (int row = 0; row < 4; row++) rows[row] = load_every_fourth(from + row * stride, stride);
  for_word_squares(rows, 0, [&](int word, Words found) __attribute__((always_inline)) { words[word] = found; });
#else
  load_transposed(from, stride, words, 1);
#endif
}

}  // namespace moe::cpu
