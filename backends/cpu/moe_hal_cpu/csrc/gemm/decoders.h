// A weight format is one decoder. It turns a vector of raw words into the operands of `kSteps` steps, exactly and
// unscaled: the true code is kUnit times what `step` gives. The GEMM applies scales to a group's sum.
// `as_fp16` gives the same operands from 16 bits of codes, for gemm/packers.h.
#pragma once

#include <array>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "gemm/tiling.h"

namespace moe::cpu {

template <int kStepsInWord, int kUnitValue = 1>
struct Decoder {
  static constexpr int kSteps = kStepsInWord;
  static constexpr float kUnit = kUnitValue;
  static constexpr bool kHasZeros = false;
};

// Words that are operands already.
struct Plain : Decoder<1> {
  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return raw;
  }
};

struct Bf16 : Decoder<2> {
  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return kStep == 0 ? raw << 16 : raw & 0xFFFF0000;
  }
};

struct Fp16 : Decoder<2> {
  template <int kStep>
  MOE_INLINE static Words as_fp16(Words shorts) {
    return shorts;
  }

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return Words(widen_fp16<kStep>(group_shorts(raw)));
  }
};

// With a zero bit inserted above its exponent, an e4m3 code is the fp16 for 1/256 of its value, subnormals included.
struct Fp8 : Decoder<4, 256> {
  // The low or high byte of each 16 bits, taken as signed.
  template <int kStep>
  MOE_INLINE static Words times_128(Words shorts) {
#ifdef MOE_PACKS_FP16
    return dot_bytes(Words{} + (0x00800080u << 8 * kStep), shorts);
#else
    return Words(Shorts(kStep ? shorts & 0xFF00FF00 : Words(Shorts(shorts) << 8)) >> 1);
#endif
  }

  template <int kStep>
  MOE_INLINE static Words as_fp16(Words shorts) {
    const Words bits = times_128<kStep>(shorts);
    // Bit 14 now repeats the sign. Adding 1 to the code flips it only for NaN, so the xor leaves it set only then.
    return bits ^ ((bits + 0x00800080) & 0x40004000);
  }

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return Words(widen_fp16<kStep / 2>(as_fp16<kStep % 2>(group_shorts(raw))));
  }
};

#ifdef MOE_PACKS_FP16
// The same fp16, in fewer instructions, for codes that are not NaN.
struct FiniteFp8 {
  template <int kStep>
  MOE_INLINE static Words as_fp16(Words shorts) {
    return Fp8::times_128<kStep>(shorts) & 0xBFFFBFFF;
  }
};
#endif

// table[index % kSize] in each lane.
template <int kSize>
MOE_INLINE Floats look_up(const float* table, Words index) {
  if constexpr (kSize == kLanes) {
    return permute(load<Floats>(table), index);
  } else {
    return (index & kSize / 2) != 0 ? look_up<kSize / 2>(table + kSize / 2, index) : look_up<kSize / 2>(table, index);
  }
}

// nibble - offset. One mask leaves the nibble in the mantissa of a float whose exponent makes its lowest bit worth 1.
template <int kStep>
MOE_INLINE Floats nibble_minus(Words raw, float offset) {
  constexpr int kShift = kStep % 4 * 4;
  constexpr uint32_t kExponent = (127 + 23 - kShift) << 23;
  const Words under_ones = opaque((kStep < 4 ? raw : raw >> 16) | 0xFFFF0000);
  return Floats(under_ones & (kExponent | 0xF << kShift)) - ((1 << (23 - kShift)) + offset);
}

// The top byte of the fp16 for a value that needs no more: 0, or at least 1/2 with at most three significant bits.
constexpr uint8_t fp16_top_byte(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return (bits >> 24 & 0x80) | (value == 0 ? 0 : (bits >> 21 & 0x3FF) - ((127 - 15) << 2));
}

// A format with 16 values, `Values::kValues`.
template <class Values>
struct NibbleDecoder : Decoder<8> {
#ifdef MOE_PACKS_FP16
  template <int kStep>
  MOE_INLINE static Words as_fp16(Words shorts) {
    static constexpr auto kTable = [] {
      std::array<uint8_t, kVectorBytes> table{};
      for (int i = 0; i < kVectorBytes; i++) table[i] = fp16_top_byte(Values::kValues[i % 16]);
      return table;
    }();
    const Words tops = permute_bytes(load<Words>(&kTable), (kStep % 2 ? shorts >> 4 : shorts) & 0x0F0F0F0F);
    return kStep / 2 ? tops & 0xFF00FF00 : Words(Shorts(tops) << 8);
  }
#endif
};

struct Int4 : NibbleDecoder<Int4> {
  static constexpr float kValues[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return Words(kLanes == 16 ? look_up<16>(kValues, raw >> 4 * kStep) : nibble_minus<kStep>(raw, 8));
  }
};

struct Int4WithZeros : NibbleDecoder<Int4> {
  static constexpr bool kHasZeros = true;
  static constexpr float kValues[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats zero) {
    return Words((kLanes == 16 ? look_up<16>(kValues, raw >> 4 * kStep) : nibble_minus<kStep>(raw, 0)) - zero);
  }
};

struct Int8 : Decoder<4> {
  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return Words(to_floats(Ints(raw << (24 - 8 * kStep)) >> 24));
  }
};

// The codes of MXFP4 and NVFP4.
struct Fp4 : NibbleDecoder<Fp4> {
  static constexpr float kValues[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.0, -.5, -1, -1.5, -2, -3, -4, -6};

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
#ifdef MOE_PACKS_FP16
    // The low bytes of the values in bf16, then their high bytes. Four steps share each lookup.
    static constexpr auto kTables = [] {
      std::array<uint8_t, 32> tables{};
      for (int i = 0; i < 32; i++) tables[i] = __builtin_bit_cast(uint32_t, kValues[i % 16]) >> (i < 16 ? 16 : 24);
      return tables;
    }();
    return Bf16::step<kStep / 2 % 2>(look_up_nibbles<kStep / 4, kStep % 2>(&kTables[0], &kTables[16], raw), Floats{});
#else
    const Words code = raw >> 4 * kStep;
    if constexpr (kLanes == 16) return Words(look_up<16>(kValues, code));
    return Words(look_up<kLanes == 16 ? 16 : 8>(kValues, code)) | (raw << (28 - 4 * kStep) & 0x80000000);
#endif
  }
};

template <class Math>
struct Fp8Pairs;

#ifdef MOE_HAS_BF16_PAIRS
// Every code is exact in bf16.
template <>
struct Fp8Pairs<PairMath> : Decoder<2> {
  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    return e4m3_pairs<kStep>(raw);
  }
};
#endif

// Calls body(decoder) with the decoder for dense weights, which have the type of the input rows.
template <class Math, class Body>
MOE_INLINE void with_dense_decoder(DType dtype, Body body) {
  if (dtype == Math::kDType) return body(Plain{});
  if constexpr (Math::kValues == 1) {
    if (dtype == DType::kFloat16) return body(Fp16{});
#ifndef MOE_HAS_BF16_PAIRS
    body(Bf16{});
#endif
  }
}

// Calls body(decoder) with the decoder that gives fp32 operands for a quantised format.
template <class Body>
MOE_INLINE auto with_code_decoder(Format format, bool has_zeros, Body body) {
  switch (format) {
    case Format::kFp8:
      return body(Fp8{});
    case Format::kInt4:
      return has_zeros ? body(Int4WithZeros{}) : body(Int4{});
    case Format::kMxfp4:
    case Format::kNvfp4:
      return body(Fp4{});
    case Format::kInt8:
      return body(Int8{});
    case Format::kDense:
      break;
  }
  std::abort();
}

// The same for Math's operands. FP8 is all that PairMath meets, since integers multiply bf16 rows by the other codes.
template <class Math, class Body>
MOE_INLINE auto with_code_decoder_for(Format format, bool has_zeros, Body body) {
  if constexpr (Math::kValues == 2) {
    if (format != Format::kFp8) std::abort();
    return body(Fp8Pairs<Math>{});
  } else {
    return with_code_decoder(format, has_zeros, body);
  }
}

template <class Body, int... kIndices>
MOE_INLINE void unrolled(Body body, std::integer_sequence<int, kIndices...>) {
  (body(std::integral_constant<int, kIndices>{}), ...);
}

// Calls body(i) for i below kCount, where i is a compile-time constant.
template <int kCount, class Body>
MOE_INLINE void unrolled(Body body) {
  unrolled(body, std::make_integer_sequence<int, kCount>{});
}

}  // namespace moe::cpu
