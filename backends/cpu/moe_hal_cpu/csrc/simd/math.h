// Elementary functions on vectors. Each lane's result depends on that lane alone, and NaN stays NaN.
#pragma once

#include "moe_hal/activations.h"
#include "simd/vector.h"

namespace moe::cpu {

struct VectorMath {
  using Value = Floats;

  MOE_INLINE static Floats abs(Floats x) { return absolute(x); }

  // Coefficients go from the highest power down.
  template <int kCount>
  MOE_INLINE static Floats polynomial(Floats x, const float (&coefficients)[kCount]) {
    Floats sum = splat(coefficients[0]);
    MOE_UNROLL
    for (int i = 1; i < kCount; i++) sum = fma(sum, x, splat(coefficients[i]));
    return sum;
  }

  // 2^n * e^r, with n the integer nearest to x / ln 2.
  MOE_INLINE static Floats exp(Floats x) {
    constexpr float kUnderflow = -104.0f, kOverflow = 89.0f, kLog2e = 1.44269504f;
    constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact.
    constexpr float kRounder = 0x1.8p23f;                                // Its last bit is worth 1.
    constexpr float kTaylor[] = {1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
    x = x < kUnderflow ? splat(kUnderflow) : x;
    x = x > kOverflow ? splat(kOverflow) : x;
    const Floats rounded = fma(x, splat(kLog2e), splat(kRounder)), n = rounded - kRounder;
    const Floats r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
    // Two factors, since 2^n alone may not be a normal number.
    const Words exponent = Words(rounded) - Words(splat(kRounder)), half = Words(Ints(exponent) >> 1);
    return polynomial(r, kTaylor) * Floats((half + 127) << 23) * Floats((exponent - half + 127) << 23);
  }

  // t * P(t) * e^(-x²) with t = 1 / (1 + |x| / 2). P is a least-squares fit, good to 6e-8 of the result.
  MOE_INLINE static Floats erfc(Floats x) {
    constexpr float kFit[] = {-0.06020521f, 0.28990433f, -0.49774992f, 0.28953269f, -0.03407368f,
                              0.20563397f,  0.24241343f, 0.28246245f,  0.28208190f};
    const Floats t = 2.0f / (2.0f + abs(x)), tail = t * polynomial(t, kFit) * exp(-x * x);
    return x < 0.0f ? 2.0f - tail : tail;
  }

  // max(x, 0) + log(1 + u) with u = e^-|x|, through the series of 2 atanh(u / (2 + u)).
  MOE_INLINE static Floats softplus(Floats x) {
    constexpr float kSeries[] = {2 / 15.0f, 2 / 13.0f, 2 / 11.0f, 2 / 9.0f, 2 / 7.0f, 2 / 5.0f, 2 / 3.0f, 2.0f};
    const Floats u = exp(-abs(x)), s = u / (2.0f + u);
    return fma(s, polynomial(s * s, kSeries), x < 0.0f ? Floats{} : x);
  }
};

using VectorActivations = Activations<VectorMath>;

}  // namespace moe::cpu
