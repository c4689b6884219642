// The primitives of simd/vector.h for any processor. Compilers turn them into 128-bit code, such as SSE2.
#pragma once

namespace moe::cpu {

constexpr int kRegisters = 16;

template <class Vector, class Lane>
MOE_INLINE Vector from_lanes(Lane lane) {
  return Vector{lane(0), lane(1), lane(2), lane(3)};
}

MOE_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  return from_lanes<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
#else
  return a * b + c;
#endif
}

MOE_INLINE Floats sqrt(Floats x) {
  return from_lanes<Floats>([&](int i) { return __builtin_sqrtf(x[i]); });
}

MOE_INLINE Floats permute(Floats table, Words index) {
  return from_lanes<Floats>([&](int i) { return table[index[i] % kLanes]; });
}

MOE_INLINE int32_t largest(Ints values) {
  const int32_t low = values[0] > values[1] ? values[0] : values[1];
  const int32_t high = values[2] > values[3] ? values[2] : values[3];
  return low > high ? low : high;
}

MOE_INLINE Words load_shorts(const void* from) {
  return from_lanes<Words>([&](int i) { return uint32_t{load<uint16_t>(static_cast<const char*>(from) + 2 * i)}; });
}

MOE_INLINE Words load_bytes(const void* from) {
  return from_lanes<Words>([&](int i) { return uint32_t{static_cast<const uint8_t*>(from)[i]}; });
}

MOE_INLINE void store_shorts(void* to, Words words) {
  for (int i = 0; i < kLanes; i++) store(static_cast<char*>(to) + 2 * i, static_cast<uint16_t>(words[i]));
}

MOE_INLINE Words group_shorts(Words words) {
  const Shorts s = Shorts(words);
  return Words(Shorts{s[0], s[2], s[4], s[6], s[1], s[3], s[5], s[7]});
}

constexpr uint32_t kFp16Rebias = (127 - 15) << 23;

MOE_INLINE Floats load_fp16(const void* from) {
  const Words bits = load_shorts(from), size = bits & 0x7FFF;
  const Words normal = (size << 13) + (size >= 0x7C00 ? Words{} + 2 * kFp16Rebias : Words{} + kFp16Rebias);
  const Words subnormal = Words(to_floats(Ints(size)) * 0x1p-24f);
  return Floats((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

template <int kHalf>
MOE_INLINE Floats widen_fp16(Words halves) {
  return load_fp16(reinterpret_cast<const char*>(&halves) + kHalf * 2 * kLanes);
}

MOE_INLINE void store_fp16(void* to, Floats values) {
  const Words size = Words(values) & 0x7FFFFFFF;
  const Words normal = (size - kFp16Rebias + 0xFFF + (size >> 13 & 1)) >> 13;
  // The last bit of 0.5 is worth 2^-24, so adding it rounds to fp16's subnormal spacing.
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  const Words finite = Floats(size) < 0x1p-14f ? subnormal : normal;
  const Words too_large = size > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  store_shorts(to, (Floats(size) < 0x1p16f ? finite : too_large) | (Words(values) >> 16 & 0x8000));
}

template <class Body>
MOE_INLINE void for_transposed(const char* from, int64_t stride, Body body) {
  const Words rows[kLanes] = {load<Words>(from), load<Words>(from + stride), load<Words>(from + 2 * stride),
                              load<Words>(from + 3 * stride)};
  MOE_UNROLL
  for (int word = 0; word < kLanes; word++) {
    body(word, from_lanes<Words>([&](int i) { return rows[i][word]; }));
  }
}

}  // namespace moe::cpu
