// The vector layer. Arithmetic, comparisons and `?:` come from the compiler's vector types; one small header for each
// instruction set adds what those cannot say:
//
//   fma(a, b, c), sqrt(x)     largest(ints): the highest lane     permute(table, i): table[i % kLanes] in each lane
//   load_shorts, load_bytes   kLanes narrow integers, one to a lane;  store_shorts: the reverse
//   group_shorts(words)       every lane's low 16 bits, then every lane's high 16 bits
//   widen_fp16<half>(words)   the first or second kLanes of a register's 16-bit floats;  store_fp16
//   for_transposed            calls body(word, vector) for a square of 32-bit words; lane i comes from row i
//
// A set that multiplies words of two bf16 values defines MOE_HAS_BF16_PAIRS, and adds:
//
//   dot_pairs(a, b, sum)      sum + a.low * b.low + a.high * b.high, where `a` comes from broadcast_pair(word)
//   e4m3_pairs<pair>(words)   the first or last two of each word's four FP8 codes, as bf16
#pragma once

#include <cstdint>
#include <cstring>

#include "moe_hal/abi.h"

#define MOE_UNROLL _Pragma("GCC unroll 32")

namespace moe::cpu {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels read narrow values out of little-endian words");

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kVectorBytes = 4 * kLanes;
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

template <class T>
MOE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
MOE_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// The same words, in a register, with their origin hidden. Otherwise GCC loads a vector again for each use, and
// reorders bit tricks into forms that take more instructions.
MOE_INLINE Words opaque(Words words) {
#ifdef __AVX2__
  asm("" : "+v"(words));
#elif defined(__aarch64__)
  asm("" : "+w"(words));
#endif
  return words;
}

// Subtracting zero, unlike adding it, keeps the sign of -0 and so costs nothing.
MOE_INLINE Floats splat(float value) { return value - Floats{}; }
MOE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

MOE_INLINE Floats absolute(Floats values) { return Floats(Words(values) & 0x7FFFFFFF); }

MOE_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

MOE_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// How many lanes are filled when `remaining` elements are left.
MOE_INLINE int lanes_for(int64_t remaining) { return remaining < kLanes ? static_cast<int>(remaining) : kLanes; }

MOE_INLINE float sum_lanes(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += values[lane];
  return sum;
}

// The bits of the bf16 that equals a positive FP8 code.
constexpr uint16_t e4m3_as_bf16(int code) {
  const int exponent = code >> 3, units = exponent ? (8 + code % 8) << (exponent - 1) : code;
  return code == 127 ? 0x7FC0 : __builtin_bit_cast(uint32_t, units * 0x1p-9f) >> 16;
}

}  // namespace moe::cpu

#if defined(__AVX512F__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#elif defined(__aarch64__)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace moe::cpu {

MOE_INLINE bool any_lane(Ints mask) { return largest(mask & 1); }

MOE_INLINE void load_transposed(const char* from, int64_t stride, Words* to, int to_stride) {
  for_transposed(from, stride,
                 [&](int word, Words words) __attribute__((always_inline)) { to[word * to_stride] = words; });
}

}  // namespace moe::cpu
