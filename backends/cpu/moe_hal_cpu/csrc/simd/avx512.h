// The primitives of simd/vector.h for AVX-512, and those that need its BF16 and VBMI extensions.
#pragma once

// GCC 12 takes the undefined registers in its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <array>

namespace moe::cpu {

constexpr int kRegisters = 32;

MOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
MOE_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
MOE_INLINE Floats permute(Floats table, Words index) { return _mm512_permutexvar_ps(__m512i(index), table); }
MOE_INLINE int32_t largest(Ints values) { return _mm512_reduce_max_epi32(__m512i(values)); }

MOE_INLINE Words load_shorts(const void* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
MOE_INLINE Words load_bytes(const void* from) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
MOE_INLINE void store_shorts(void* to, Words words) { store(to, _mm512_cvtepi32_epi16(__m512i(words))); }

// table[index % 32] in each 16-bit lane.
MOE_INLINE Words permute_shorts(Words table, Words index) {
  return Words(_mm512_permutexvar_epi16(__m512i(index), __m512i(table)));
}

MOE_INLINE Words group_shorts(Words words) {
  constexpr Shorts kOrder = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                             1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return permute_shorts(words, Words(kOrder));
}

template <int kHalf>
MOE_INLINE Floats widen_fp16(Words halves) {
  return _mm512_cvtph_ps(kHalf ? _mm512_extracti64x4_epi64(__m512i(halves), 1)
                               : _mm512_castsi512_si256(__m512i(halves)));
}
MOE_INLINE Floats load_fp16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
MOE_INLINE void store_fp16(void* to, Floats values) { store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

// In each 16 bits, the sum of two products of an unsigned byte and a signed one.
MOE_INLINE Words dot_bytes(Words unsigned_bytes, Words signed_bytes) {
  return Words(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
// In each lane, the sum of two products of signed 16-bit values.
MOE_INLINE Words dot_shorts(Words a, Words b) { return Words(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

// 16 bytes of rows 0, 4, 8 and 12.
MOE_INLINE __m512i load_every_fourth(const char* from, int64_t stride) {
  __m512i rows = _mm512_broadcast_i32x4(load<__m128i>(from));
  rows = _mm512_inserti32x4(rows, load<__m128i>(from + 4 * stride), 1);
  rows = _mm512_inserti32x4(rows, load<__m128i>(from + 8 * stride), 2);
  return _mm512_inserti32x4(rows, load<__m128i>(from + 12 * stride), 3);
}

// Transposes the square of words in each quarter of four rows, and calls body(first + word, vector).
template <class Body>
MOE_INLINE void for_word_squares(const __m512i (&rows)[4], int first, Body body) {
  const __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
  const __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
  body(first + 0, Words(_mm512_unpacklo_epi64(a, b)));
  body(first + 1, Words(_mm512_unpackhi_epi64(a, b)));
  body(first + 2, Words(_mm512_unpacklo_epi64(c, d)));
  body(first + 3, Words(_mm512_unpackhi_epi64(c, d)));
}

template <class Body>
MOE_INLINE void for_transposed(const char* from, int64_t stride, Body body) {
  // First each 128-bit quarter of four rows is transposed by itself, and then the quarters change places.
  const auto row = [&](int index) { return __m512i(opaque(load<Words>(from + index * stride))); };
  __m512i quads[4][4];
  MOE_UNROLL
  for (int quad = 0; quad < 4; quad++, from += 4 * stride) {
    const __m512i rows[4] = {row(0), row(1), row(2), row(3)};
    for_word_squares(rows, 0,
                     [&](int word, Words found) __attribute__((always_inline)) { quads[word][quad] = __m512i(found); });
  }
  Words words[kLanes];
  MOE_UNROLL
  for (int word = 0; word < 4; word++) {
    const __m512i* q = quads[word];
    const __m512i a = _mm512_shuffle_i32x4(q[0], q[1], 0x88), b = _mm512_shuffle_i32x4(q[2], q[3], 0x88);
    const __m512i c = _mm512_shuffle_i32x4(q[0], q[1], 0xDD), d = _mm512_shuffle_i32x4(q[2], q[3], 0xDD);
    words[word + 0] = Words(_mm512_shuffle_i32x4(a, b, 0x88));
    words[word + 4] = Words(_mm512_shuffle_i32x4(c, d, 0x88));
    words[word + 8] = Words(_mm512_shuffle_i32x4(a, b, 0xDD));
    words[word + 12] = Words(_mm512_shuffle_i32x4(c, d, 0xDD));
  }
  MOE_UNROLL
  for (int word = 0; word < kLanes; word++) body(word, words[word]);
}

#if defined(__AVX512BF16__) && defined(__AVX512VBMI__)
#define MOE_HAS_BF16_PAIRS

MOE_INLINE Words broadcast_pair(const uint32_t* word) { return Words{} + *word; }
MOE_INLINE Floats dot_pairs(Words a, Words b, Floats sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

// Looks up the low and the high bytes of the 128 magnitudes. Each lookup covers all four codes, so the pairs share it.
template <int kPair>
MOE_INLINE Words e4m3_pairs(Words words) {
  static constexpr auto kTables = [] {
    std::array<uint8_t, 256> tables{};
    for (int i = 0; i < 128; i++) tables[i] = e4m3_as_bf16(i) & 0xFF, tables[128 + i] = e4m3_as_bf16(i) >> 8;
    return tables;
  }();
  const __m512i order = _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100);
  const __m512i codes = _mm512_shuffle_epi8(__m512i(words), order);
  const __m512i low = _mm512_permutex2var_epi8(load<__m512i>(&kTables[0]), codes, load<__m512i>(&kTables[64]));
  const __m512i high = _mm512_permutex2var_epi8(load<__m512i>(&kTables[128]), codes, load<__m512i>(&kTables[192]));
  const __m512i with_signs = __m512i(Words(high) | (Words(codes) & 0x80808080));
  return Words(kPair ? _mm512_unpackhi_epi8(low, with_signs) : _mm512_unpacklo_epi8(low, with_signs));
}
#endif

}  // namespace moe::cpu
