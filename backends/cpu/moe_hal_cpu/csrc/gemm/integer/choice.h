// Which encoding serves a product.
#pragma once

#include "gemm/integer/encodings.h"
#include "gemm/integer/shorts.h"

namespace moe::cpu {

// The quickest for a few rows, whose codes are streamed, and the quickest with the same sums for a panel.
template <class Codes, int kBits, int kSpans>
struct Encodings {
#ifdef MOE_HAS_NARROW_DOTS
  static constexpr bool kNeedsShorts = std::is_same_v<Codes, Int8Bytes>;
  using Few =
      std::conditional_t<kNeedsShorts, PlainShorts<kBits, kSpans>, BytePlanes<kBits / 8, kSpans, Codes::kParts>>;
#else
  using Few = BytePlanes<kBits / 8, kSpans, Codes::kParts>;
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
  using Many = MatrixTiles<Few>;
#elif defined(MOE_PREFERS_WINOGRAD)
  using Many = std::conditional_t<kBits == 16 || kNeedsShorts, WinogradShorts<kBits, kSpans, Codes::kParts>, Few>;
#else
  using Many = Few;
#endif
};

// No encoding has more.
constexpr int kMostOperands = 2 * kSpanSteps + 2;

// Calls body(codes, encodings) for inputs of this many bits.
template <class Body>
MOE_INLINE void with_encodings(int bits, const Matrix& matrix, Body body) {
  with_code_bytes(matrix.format, [&](auto codes) {
    using Codes = decltype(codes);
    if (bits == 16) return body(codes, Encodings<Codes, 16, 1>{});
    if constexpr (Codes::kHasLongGroups) {
      // With 8 bits and long groups, a segment is as long as its sums can hold.
      constexpr int kSpans = kNarrowDots && std::is_same_v<Codes, Int4Bytes> ? 2 : 4;
      if (SpanGroups(matrix).of(kSpans - 1) == 0) return body(codes, Encodings<Codes, 8, kSpans>{});
    }
    body(codes, Encodings<Codes, 8, 1>{});
  });
}

}  // namespace moe::cpu
