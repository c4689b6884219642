// The activations and their slopes, for every C++ backend.
//
// `Math` supplies `Value`, which is a float or a vector of them, and static `exp` and `erfc` on it. Comparisons are
// written so that a NaN passes through every clamp.
#pragma once

#include "moe_hal/abi.h"

namespace moe {

template <class Math>
class Activations {
 public:
  using Value = typename Math::Value;

  struct WithSlopes {
    Value hidden, by_gate, by_up;
  };

  MOE_INLINE explicit Activations(const Activation& activation)
      : limit_(Value{} + static_cast<float>(activation.clamp)), kind_(activation.kind) {}

  MOE_INLINE static Value sigmoid(Value x) { return 1.0f / (1.0f + Math::exp(-x)); }

  // An activation with no gate reads `gate` alone.
  MOE_INLINE Value operator()(Value gate, Value up) const {
    if (kind_ == ActivationKind::kRelu2) return relu(gate) * relu(gate);
    gate = clamp_gate(gate);
    return gate * share(gate) * clamp_up(up);
  }

  MOE_INLINE WithSlopes with_slopes(Value raw_gate, Value raw_up) const {
    if (kind_ == ActivationKind::kRelu2) return {relu(raw_gate) * relu(raw_gate), 2.0f * relu(raw_gate), Value{}};
    const Value gate = clamp_gate(raw_gate), up = clamp_up(raw_up), passed = share(gate);
    const Value by_gate = (passed + gate * share_slope(gate, passed)) * up;
    const Value up_size = raw_up < 0.0f ? -raw_up : raw_up;
    return {gate * passed * up, raw_gate > limit_ ? Value{} : by_gate, up_size > limit_ ? Value{} : gate * passed};
  }

 private:
  static constexpr float kGptOssAlpha = 1.702f;
  static constexpr float kSqrtHalf = 0.70710678f;
  static constexpr float kNormalPeak = 0.39894228f;  // 1 / sqrt(2 pi)
  // (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the constants of GELU's usual form.
  static constexpr float kTanhLinear = 1.59576912f;
  static constexpr float kTanhCubic = kTanhLinear * 0.044715f;

  MOE_INLINE static Value relu(Value x) { return x < 0.0f ? Value{} : x; }
  MOE_INLINE Value clamp_gate(Value gate) const { return gate > limit_ ? limit_ : gate; }
  MOE_INLINE Value clamp_up(Value up) const {
    up = up > limit_ ? limit_ : up;
    up = up < -limit_ ? -limit_ : up;
    return kind_ == ActivationKind::kGptOss ? up + 1.0f : up;
  }

  // Every gate function is x times a share between 0 and 1.
  MOE_INLINE Value share(Value x) const {
    if (kind_ == ActivationKind::kGelu) return 0.5f * Math::erfc(x * -kSqrtHalf);
    if (kind_ == ActivationKind::kGeluTanh) x = x * (kTanhLinear + kTanhCubic * x * x);
    return sigmoid(kind_ == ActivationKind::kGptOss ? x * kGptOssAlpha : x);
  }

  MOE_INLINE Value share_slope(Value x, Value passed) const {
    if (kind_ == ActivationKind::kGelu) return kNormalPeak * Math::exp(-0.5f * x * x);
    const Value slope = passed * (1.0f - passed);
    if (kind_ == ActivationKind::kGeluTanh) return slope * (kTanhLinear + 3.0f * kTanhCubic * x * x);
    return kind_ == ActivationKind::kGptOss ? slope * kGptOssAlpha : slope;
  }

  Value limit_;
  ActivationKind kind_;
};

}  // namespace moe
