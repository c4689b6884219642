// The number formats, decoded and rounded one at a time, with no vendor type and no fp64.
//
// Each format has `kBits`, and `decode`, which reads that many bits from the bottom of a word and ignores the rest.
// A dialect whose hardware converts fp16 names its type for it in MOE_HALF before it includes this.
#pragma once

#include "moe_hal/abi.h"

#if defined(__clang__) || defined(__CUDA_ARCH__)
#define MOE_UNROLL _Pragma("unroll")
#define MOE_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define MOE_UNROLL
#define MOE_KEEP_LOOP
#else
#define MOE_UNROLL _Pragma("GCC unroll 32")
#define MOE_KEEP_LOOP _Pragma("GCC unroll 1")
#endif

namespace moe::gpu {

template <class To, class From>
MOE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// std::min and std::max are not device functions in every dialect.
template <class T>
MOE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MOE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

struct Float32 {
  using Unit = uint32_t;  // What strides count.
  static constexpr int kBits = 32;
  MOE_INLINE static float decode(uint32_t bits) { return bit_cast<float>(bits); }
  MOE_INLINE static uint32_t encode(float value) { return bit_cast<uint32_t>(value); }
};

struct Bfloat16 {
  using Unit = uint16_t;
  static constexpr int kBits = 16;
  MOE_INLINE static float decode(uint32_t bits) { return bit_cast<float>(bits << 16); }
  MOE_INLINE static uint32_t encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return (value != value ? kNanBits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Unit = uint16_t;
  static constexpr int kBits = 16;
#ifdef MOE_HALF
  MOE_INLINE static float decode(uint32_t bits) { return static_cast<float>(bit_cast<MOE_HALF>(Unit(bits))); }
  MOE_INLINE static uint32_t encode(float value) { return bit_cast<Unit>(MOE_HALF(value)); }
#else
  MOE_INLINE static float decode(uint32_t bits) {
    const uint32_t size = bits & 0x7fff, widened = size << 13;
    const uint32_t result = size < 0x400    ? bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f)
                            : size < 0x7c00 ? widened + kBiasGap
                                            : widened | kInfinityBits;
    return bit_cast<float>(result | (bits << 16 & kSignBit));
  }
  MOE_INLINE static uint32_t encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, size = bits & ~kSignBit;
    if (size >= bit_cast<uint32_t>(0x1p16f)) return sign | (size > kInfinityBits ? 0x7e00 : 0x7c00);
    // Floats near 0.5 are as far apart as fp16's subnormals, so the addition does the rounding.
    if (size < bit_cast<uint32_t>(0x1p-14f)) return sign | (bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ff);
    return sign | (size - kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
  }
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
#endif
};

// The narrow floats go by way of fp16, whose subnormals line up with theirs and are never flushed. Their `decode` takes
// any code of a word, and widens those in its two halves at once, so the compiler does that work once for each pair.
struct E4m3 {
  using Unit = uint8_t;
  static constexpr int kBits = 8;
  MOE_INLINE static float decode(uint32_t word, int index = 0) {
    const uint32_t codes = word >> index % 2 * kBits, sizes = codes & 0x007f007f;
    // Only NaN's code carries into the bit that fills fp16's exponent.
    const uint32_t halves = (sizes | ((sizes + 0x00010001) & 0x00800080)) << 7 | (codes & 0x00800080) << 8;
    return Float16::decode(halves >> index / 2 * 16) * 0x1p8f;
  }
};

struct E2m1 {
  using Unit = uint8_t;
  static constexpr int kBits = 4;
  MOE_INLINE static float decode(uint32_t word, int index = 0) {
    const uint32_t codes = word >> index % 4 * kBits, halves = (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12;
    return Float16::decode(halves >> index / 4 * 16) * 0x1p14f;
  }
};

// The same codes, under scales of another kind.
struct Nvfp4 : E2m1 {};

struct Int8 {
  using Unit = uint8_t;
  static constexpr int kBits = 8;
  MOE_INLINE static float decode(uint32_t bits) {
    return bit_cast<float>(bit_cast<uint32_t>(0x1p23f) | ((bits & 255) ^ 128)) - (0x1p23f + 128);
  }
};

struct Int4 {
  using Unit = uint8_t;
  static constexpr int kBits = 4;
  // Two full-rate operations, where a conversion from an integer runs at a quarter of the rate.
  MOE_INLINE static float decode(uint32_t bits) {
    return bit_cast<float>(bit_cast<uint32_t>(0x1p23f) | (bits & 15)) - 0x1p23f;
  }
};

struct E8m0 {
  using Unit = uint8_t;
  static constexpr int kBits = 8;
  MOE_INLINE static float decode(uint32_t bits) {
    bits &= 0xff;
    return bit_cast<float>(bits == 0xff ? kNanBits : greater(bits << 23, 1u << 22));
  }
};

// One element of any float type, at an offset that counts elements. Nothing waits for the bits until they are decoded.
MOE_INLINE uint32_t load_float_bits(const Tensor& tensor, int64_t offset) {
  return tensor.dtype == DType::kFloat32 ? tensor.as<uint32_t>()[offset] : tensor.as<uint16_t>()[offset];
}

MOE_INLINE float decode_float(DType dtype, uint32_t bits) {
  if (dtype == DType::kFloat32) return Float32::decode(bits);
  return dtype == DType::kBfloat16 ? Bfloat16::decode(bits) : Float16::decode(bits);
}

MOE_INLINE float load_float(const Tensor& tensor, int64_t offset) {
  return decode_float(tensor.dtype, load_float_bits(tensor, offset));
}

MOE_INLINE void store_float(const Tensor& tensor, int64_t offset, float value) {
  if (tensor.dtype == DType::kFloat32) {
    tensor.as<float>()[offset] = value;
  } else {
    const uint32_t bits = tensor.dtype == DType::kBfloat16 ? Bfloat16::encode(value) : Float16::encode(value);
    tensor.as<uint16_t>()[offset] = static_cast<uint16_t>(bits);
  }
}

MOE_INLINE int64_t offset_of(const Tensor& tensor, int64_t first, int64_t second, int64_t third = 0) {
  return first * tensor.stride[0] + second * tensor.stride[1] + third * tensor.stride[2];
}

// On the host: calls `use` with the format of a float type.
template <class Use>
auto with_float_type(DType dtype, Use use) {
  if (dtype == DType::kFloat32) return use(Float32{});
  return dtype == DType::kBfloat16 ? use(Bfloat16{}) : use(Float16{});
}

}  // namespace moe::gpu
