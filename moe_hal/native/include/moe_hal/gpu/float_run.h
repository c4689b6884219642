// A run of floats whose type may be known only at run time. One kernel then serves all three, at the price of a branch
// that all threads take alike. Where the type is known at compile time, the choice folds away.
#pragma once

#include "moe_hal/gpu/packed.h"

namespace moe::gpu {

// Left as loaded, so that nothing waits for it until it is decoded.
template <int kCount>
struct FloatRun {
  Packed<Float32, kCount> bits;  // 16-bit numbers fill the first half.

  // As `Packed::load` does, from `at` elements into `data`.
  MOE_INLINE static FloatRun load(const void* data, DType dtype, int64_t at, int64_t stride, int64_t count) {
    if (dtype == DType::kFloat32) {
      return {Packed<Float32, kCount>::load(static_cast<const uint32_t*>(data) + at, stride, count)};
    }
    const auto narrow = Packed<Bfloat16, kCount>::load(static_cast<const uint16_t*>(data) + at, stride, count);
    FloatRun run = {};
    MOE_UNROLL
    for (int i = 0; i < kCount / 2; i++) run.bits.words[i] = narrow.words[i];
    return run;
  }

  MOE_INLINE void decode(DType dtype, float* values) const {
    if (dtype == DType::kFloat32) return bits.decode(values);
    if (dtype == DType::kBfloat16) {
      MOE_UNROLL
      for (int i = 0; i < kCount; i++) values[i] = Bfloat16::decode(bits.words[i / 2] >> i % 2 * 16);
    } else {
      MOE_UNROLL
      for (int i = 0; i < kCount; i++) values[i] = Float16::decode(bits.words[i / 2] >> i % 2 * 16);
    }
  }
};

// Loads and decodes at once. The caller knows that the run is whole, contiguous and aligned.
template <int kCount>
MOE_INLINE void load_wide_floats(const void* data, DType dtype, int64_t at, float* values) {
  if (dtype == DType::kFloat32) {
    return Packed<Float32, kCount>::load_wide(static_cast<const uint32_t*>(data) + at).decode(values);
  }
  const auto run = Packed<Bfloat16, kCount>::load_wide(static_cast<const uint16_t*>(data) + at);
  if (dtype == DType::kBfloat16) return run.decode(values);
  bit_cast<Packed<Float16, kCount>>(run).decode(values);
}

}  // namespace moe::gpu
