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
      : limit_(Value{} + static_cast<float>(activation.clamp)),
        kind_(activation.kind),
        alpha_(static_cast<float>(activation.alpha)),
        beta_(static_cast<float>(activation.beta)),
        gated_(activation.gated()) {}

  MOE_INLINE static Value sigmoid(Value x) { return 1.0f / (1.0f + Math::exp(-x)); }

  // An activation with no gate reads `gate` alone.
  MOE_INLINE Value operator()(Value gate, Value up) const {
    const Value value = curve(clamp_gate(gate)).value;
    return gated_ ? value * clamp_up(up) : value;
  }

  MOE_INLINE WithSlopes with_slopes(Value raw_gate, Value raw_up) const {
    const Point point = curve(clamp_gate(raw_gate));
    if (!gated_) return {point.value, point.slope, Value{}};
    const Value up = clamp_up(raw_up), up_size = raw_up < 0.0f ? -raw_up : raw_up;
    return {point.value * up, raw_gate > limit_ ? Value{} : point.slope * up, up_size > limit_ ? Value{} : point.value};
  }

 private:
  struct Point {
    Value value, slope;
  };

  static constexpr float kSqrtHalf = 0.70710678f;
  static constexpr float kNormalPeak = 0.39894228f;  // 1 / sqrt(2 pi)
  // (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the constants of GELU's usual form.
  static constexpr float kTanhLinear = 1.59576912f;
  static constexpr float kTanhCubic = kTanhLinear * 0.044715f;
  // Past this the sigmoid is 0 or 1. A square that overflowed would make the slope 0 times infinity.
  static constexpr float kSaturatedSquare = 1e4f;

  MOE_INLINE static Value relu(Value x) { return x < 0.0f ? Value{} : x; }
  MOE_INLINE Value clamp_gate(Value gate) const { return gate > limit_ ? limit_ : gate; }
  MOE_INLINE Value clamp_up(Value up) const {
    up = up > limit_ ? limit_ : up;
    up = up < -limit_ ? -limit_ : up;
    return kind_ == ActivationKind::kGptOss ? up + beta_ : up;
  }

  // The function of the gate, or of the only input. The compiler drops a slope that is not used.
  MOE_INLINE Point curve(Value x) const {
    // Most are x * sigmoid(inner). They share that code, which keeps GPU kernels small.
    Value inner = x, inner_slope = Value{} + 1.0f;
    switch (kind_) {
      case ActivationKind::kRelu:
        return {relu(x), x <= 0.0f ? Value{} : Value{} + 1.0f};
      case ActivationKind::kRelu2:
        return {relu(x) * relu(x), 2.0f * relu(x)};
      case ActivationKind::kGelu:
      case ActivationKind::kGeluUngated: {
        const Value share = 0.5f * Math::erfc(x * -kSqrtHalf);
        return {x * share, share + x * (kNormalPeak * Math::exp(-0.5f * x * x))};
      }
      case ActivationKind::kSilu:
      case ActivationKind::kSiluUngated:
        break;
      case ActivationKind::kGeluTanh: {
        const Value square = x * x > kSaturatedSquare ? Value{} + kSaturatedSquare : x * x;
        inner = x * (kTanhLinear + kTanhCubic * square);
        inner_slope = kTanhLinear + 3.0f * kTanhCubic * square;
        break;
      }
      case ActivationKind::kGptOss:
        inner = x * alpha_;
        inner_slope = Value{} + alpha_;
        break;
    }
    const Value share = sigmoid(inner);
    return {x * share, share + x * (share * (1.0f - share) * inner_slope)};
  }

  Value limit_;
  ActivationKind kind_;
  float alpha_, beta_;
  bool gated_;
};

}  // namespace moe
