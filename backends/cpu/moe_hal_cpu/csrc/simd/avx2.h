// The primitives of simd/vector.h for AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace moe::cpu {

constexpr int kRegisters = 16;

MOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MOE_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
MOE_INLINE Floats permute(Floats table, Words index) { return _mm256_permutevar8x32_ps(table, __m256i(index)); }

MOE_INLINE int32_t largest(Ints values) {
  __m128i best = _mm_max_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  best = _mm_max_epi32(best, _mm_shuffle_epi32(best, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(best, _mm_shuffle_epi32(best, 0xB1)));
}

MOE_INLINE Words load_shorts(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
MOE_INLINE Words load_bytes(const void* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

MOE_INLINE Words group_shorts(Words words) {
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  return Words(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(words), _mm256_set_m128i(order, order)), 0xD8));
}
MOE_INLINE void store_shorts(void* to, Words words) { store(to, _mm256_castsi256_si128(__m256i(group_shorts(words)))); }

template <int kHalf>
MOE_INLINE Floats widen_fp16(Words halves) {
  return _mm256_cvtph_ps(kHalf ? _mm256_extracti128_si256(__m256i(halves), 1)
                               : _mm256_castsi256_si128(__m256i(halves)));
}
MOE_INLINE Floats load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
MOE_INLINE void store_fp16(void* to, Floats values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

// 16 bytes of rows 0 and 4.
MOE_INLINE __m256i load_every_fourth(const char* from, int64_t stride) {
  return _mm256_set_m128i(load<__m128i>(from + 4 * stride), load<__m128i>(from));
}

// Transposes the square of words in each half of four rows, and calls body(first + word, vector).
template <class Body>
MOE_INLINE void for_word_squares(const __m256i (&rows)[4], int first, Body body) {
  const __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
  body(first + 0, Words(_mm256_unpacklo_epi64(a, b)));
  body(first + 1, Words(_mm256_unpackhi_epi64(a, b)));
  body(first + 2, Words(_mm256_unpacklo_epi64(c, d)));
  body(first + 3, Words(_mm256_unpackhi_epi64(c, d)));
}

template <class Body>
MOE_INLINE void for_transposed(const char* from, int64_t stride, Body body) {
  MOE_UNROLL
  for (int half = 0; half < 2; half++) {
    // Loading the two 128-bit halves apart does the one step that would cross them.
    __m256i rows[4];
    MOE_UNROLL
    for (int row = 0; row < 4; row++) rows[row] = load_every_fourth(from + row * stride + 16 * half, stride);
    for_word_squares(rows, 4 * half, body);
  }
}

// With eight lanes and no wide lookup, decoding to fp16 and widening from memory beats decoding to fp32.
#define MOE_PACKS_FP16

// table[index] in each byte, for a table of 16 bytes that is listed twice.
MOE_INLINE Words permute_bytes(Words table, Words index) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

// Looks up the low or high nibble of each word's bytes 2 * kPair and 2 * kPair + 1. The tables hold the low and the
// high bytes of sixteen 16-bit values. The lookups cover all four bytes, so the two pairs share them.
template <int kPair, int kNibble>
MOE_INLINE Words look_up_nibbles(const uint8_t* low_table, const uint8_t* high_table, Words words) {
  const auto twice = [](__m128i half) { return Words(_mm256_set_m128i(half, half)); };
  const Words order = twice(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const Words codes = permute_bytes(words, order) >> 4 * kNibble & 0x0F0F0F0F;
  const __m256i low = __m256i(permute_bytes(twice(load<__m128i>(low_table)), codes));
  const __m256i high = __m256i(permute_bytes(twice(load<__m128i>(high_table)), codes));
  return Words(kPair ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
}

// In each 16 bits, the sum of two products of an unsigned byte and a signed one.
MOE_INLINE Words dot_bytes(Words unsigned_bytes, Words signed_bytes) {
  return Words(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
// In each lane, the sum of two products of signed 16-bit values.
MOE_INLINE Words dot_shorts(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
MOE_INLINE Words max_bytes(Words a, Words b) { return Words(_mm256_max_epu8(__m256i(a), __m256i(b))); }
MOE_INLINE bool has_full_byte(Words bytes) {
  return _mm256_movemask_epi8(_mm256_cmpeq_epi8(__m256i(bytes), _mm256_set1_epi8(-1)));
}

// Transposes eight rows as two squares of 16-bit values, one in each half of the vectors.
template <class Body>
MOE_INLINE void for_transposed_shorts(const char* from, int64_t stride, Body body) {
  const auto row = [&](int index) { return __m256i(opaque(load<Words>(from + index * stride))); };
  __m256i pairs[2][4];
  MOE_UNROLL
  for (int pair = 0; pair < 4; pair++) {
    const __m256i even = row(2 * pair), odd = row(2 * pair + 1);
    pairs[0][pair] = _mm256_unpacklo_epi16(even, odd);
    pairs[1][pair] = _mm256_unpackhi_epi16(even, odd);
  }
  for_word_squares(pairs[0], 0, body);
  for_word_squares(pairs[1], 4, body);
}

}  // namespace moe::cpu
