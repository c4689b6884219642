// A weight format is one decoder. It turns a vector of raw words into the operands of `kSteps` steps, exactly and
// unscaled: the true code is kUnit times what `step` gives. The GEMM applies scales to a group's sum.
#pragma once

#include <type_traits>
#include <utility>

#include "gemm/tiling.h"

namespace moe::cpu {

template <int kStepsInWord, int kUnitValue = 1>
struct Decoder {
  static constexpr int kSteps = kStepsInWord;
  static constexpr float kUnit = kUnitValue;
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
  MOE_INLINE static Words step(Words raw, Floats) {
    return Words(widen_fp16<kStep>(group_shorts(raw)));
  }
};

// With a zero put atop its exponent, an e4m3 code is the fp16 for 1/256 of its value, subnormals included.
struct Fp8 : Decoder<4, 256> {
  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    const Words grouped = group_shorts(raw);
    const Words bits = Words(Shorts((kStep % 2 ? grouped : grouped << 8) & 0xFF00FF00) >> 1);
    // Bit 14 now repeats the sign. Adding 1 to the code flips it only for NaN, so the xor leaves it set only then.
    return Words(widen_fp16<kStep / 2>(bits ^ ((bits + 0x00800080) & 0x40004000)));
  }
};

// table[index % kSize] in each lane.
template <int kSize>
MOE_INLINE Floats look_up(const float* table, Words index) {
  if constexpr (kSize == kLanes) {
    return permute(load<Floats>(table), index);
  } else {
    return (index & kSize / 2) != 0 ? look_up<kSize / 2>(table + kSize / 2, index) : look_up<kSize / 2>(table, index);
  }
}

struct Int4 : Decoder<8> {
  static constexpr float kValues[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    if (kLanes == 16) return Words(look_up<16>(kValues, raw >> 4 * kStep));
    // Flipping its top bit makes a nibble the two's complement of nibble - 8.
    return Words(to_floats(Ints((raw ^ 0x88888888) << (28 - 4 * kStep)) >> 28));
  }
};

struct Int4WithZeros : Decoder<8> {
  static constexpr float kValues[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats zero) {
    const Words code = raw >> 4 * kStep;
    return Words((kLanes == 16 ? look_up<16>(kValues, code) : to_floats(Ints(code & 15))) - zero);
  }
};

struct Mxfp4 : Decoder<8> {
  static constexpr float kValues[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.0, -.5, -1, -1.5, -2, -3, -4, -6};

  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats) {
    const Words code = raw >> 4 * kStep;
    if constexpr (kLanes == 16) return Words(look_up<16>(kValues, code));
    return Words(look_up<kLanes == 16 ? 16 : 8>(kValues, code)) | (raw << (28 - 4 * kStep) & 0x80000000);
  }
};

#ifdef MOE_HAS_BF16_PAIRS
// A quantised decoder for PairMath. Every code is exact in bf16.
template <class Single>
struct InPairs : Decoder<Single::kSteps / 2, static_cast<int>(Single::kUnit)> {
  template <int kStep>
  MOE_INLINE static Words step(Words raw, Floats zero) {
    if constexpr (std::is_same_v<Single, Int4> || std::is_same_v<Single, Mxfp4>) {
      return permute_shorts(Words(load<Shorts>(kTable.values)), spread_nibbles<kStep>(raw));
    } else {
      return Single::template step<2 * kStep>(raw, zero) >> 16 | Single::template step<2 * kStep + 1>(raw, zero);
    }
  }

 private:
  // The 16 values as bf16, twice over, since the lookup reads five bits.
  struct Table {
    uint16_t values[32] = {};
    constexpr Table() {
      for (int i = 0; i < 32; i++) values[i] = __builtin_bit_cast(uint32_t, Single::kValues[i % 16]) >> 16;
    }
  };
  static constexpr Table kTable{};
};
#endif

// Calls body(decoder) with the decoder that gives fp32 operands for a quantised format.
template <class Body>
MOE_INLINE auto with_code_decoder(Format format, bool has_zeros, Body body) {
  if (format == Format::kFp8) return body(Fp8{});
  if (format == Format::kMxfp4) return body(Mxfp4{});
  return has_zeros ? body(Int4WithZeros{}) : body(Int4{});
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
