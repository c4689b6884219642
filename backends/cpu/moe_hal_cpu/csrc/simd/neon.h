// The primitives of simd/vector.h for 64-bit Arm, and those that need its BF16 extension.
#pragma once

#include <arm_neon.h>

#include <array>

namespace moe::cpu {

constexpr int kRegisters = 32;

MOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
MOE_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
MOE_INLINE int32_t largest(Ints values) { return vmaxvq_s32(values); }

// table[index] in each byte, for an index below 16.
MOE_INLINE Words permute_bytes(Words table, Words index) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}
MOE_INLINE Floats permute(Floats table, Words index) {
  return Floats(permute_bytes(Words(table), vmlaq_n_u32(Words{} + 0x03020100, index % kLanes, 0x04040404)));
}

// For instructions that broadcast a lane themselves. Unlike a broadcasting load, it leaves the vector pipes free.
MOE_INLINE Words load_first_lane(const uint32_t* word) {
  Words words;
  asm("ldr %s0, %1" : "=w"(words) : "m"(*word));
  return words;
}
MOE_INLINE Words load_shorts(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
MOE_INLINE Words load_bytes(const void* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(vdup_n_u32(load<uint32_t>(from))))));
}
MOE_INLINE void store_shorts(void* to, Words words) { store(to, vmovn_u32(words)); }
MOE_INLINE Words group_shorts(Words words) {
  return permute_bytes(words, Words{0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A});
}

template <int kHalf>
MOE_INLINE Floats widen_fp16(Words halves) {
  return kHalf ? vcvt_high_f32_f16(float16x8_t(halves)) : vcvt_f32_f16(vget_low_f16(float16x8_t(halves)));
}
MOE_INLINE Floats load_fp16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
MOE_INLINE void store_fp16(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }

template <class Body>
MOE_INLINE void for_transposed(const char* from, int64_t stride, Body body) {
  const Words r0 = load<Words>(from), r1 = load<Words>(from + stride);
  const Words r2 = load<Words>(from + 2 * stride), r3 = load<Words>(from + 3 * stride);
  const Words a = vzip1q_u32(r0, r2), b = vzip1q_u32(r1, r3), c = vzip2q_u32(r0, r2), d = vzip2q_u32(r1, r3);
  body(0, Words(vzip1q_u32(a, b)));
  body(1, Words(vzip2q_u32(a, b)));
  body(2, Words(vzip1q_u32(c, d)));
  body(3, Words(vzip2q_u32(c, d)));
}

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define MOE_HAS_BF16_PAIRS

MOE_INLINE Words broadcast_pair(const uint32_t* word) { return load_first_lane(word); }
MOE_INLINE Floats dot_pairs(Words broadcast, Words pairs, Floats sum) {
  return vbfdotq_laneq_f32(sum, vreinterpretq_bf16_u32(pairs), vreinterpretq_bf16_u32(broadcast), 0);
}

// A normal code needs only shifts and a new exponent bias. Adding 1 to the magnitudes wraps NaN round to 0, next to
// the subnormal codes, and one table of 16 then replaces the results for them all.
template <int kPair>
MOE_INLINE Words e4m3_pairs(Words words) {
  static constexpr auto kTables = [] {
    std::array<uint8_t, 32> tables{};
    for (int i = 0; i < 16; i++) {
      const uint16_t bits = e4m3_as_bf16((i + 127) % 128);
      tables[i] = bits & 0xFF, tables[16 + i] = bits >> 8;
    }
    return tables;
  }();
  constexpr uint8_t kRebias = (127 - 7) / 2;
  const uint8x16_t codes = uint8x16_t(permute_bytes(words, Words{0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A}));
  const uint8x16_t index = (codes + 1) & 0x7F;
  const uint8x16_t low = vqtbx1q_u8(codes << 4, load<uint8x16_t>(&kTables[0]), index);
  const uint8x16_t high = vqtbx1q_u8(((codes & 0x7F) >> 4) + kRebias, load<uint8x16_t>(&kTables[16]), index);
  const uint8x16_t with_signs = vbslq_u8(vdupq_n_u8(0x80), codes, high);
  return Words(kPair ? vzip2q_u8(low, with_signs) : vzip1q_u8(low, with_signs));
}
#endif

}  // namespace moe::cpu
