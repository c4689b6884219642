// Interleaving vectors of any type, with the shuffles that the compiler picks.
#pragma once

#include <type_traits>
#include <utility>

#include "simd/vector.h"

namespace moe::cpu {

// a[i], b[i], a[i + 1], b[i + 1] and so on, from the start of the vectors' first or second half.
template <int kHalf, class Vector, int... kPlaces>
MOE_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kPlaces...>) {
  constexpr int kSize = sizeof...(kPlaces);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * kSize / 2 + kPlaces / 2 + kPlaces % 2 * kSize)...);
#else
  return __builtin_shuffle(a, b, Vector{(kHalf * kSize / 2 + kPlaces / 2 + kPlaces % 2 * kSize)...});
#endif
}

// Reads four vectors of integers, `stride` bytes apart. Writes the first element of each, then the second, and so on.
template <class Vector>
MOE_INLINE void interleave_four(const void* from, int64_t stride, void* to) {
  constexpr auto kPlaces = std::make_integer_sequence<int, sizeof(Vector) / sizeof(Vector{}[0])>{};
  const auto read = [&](int index) { return load<Vector>(static_cast<const char*>(from) + index * stride); };
  const auto write = [&](int index, Vector vector) { store(static_cast<char*>(to) + index * sizeof(Vector), vector); };
  const Vector a = read(0), b = read(1), c = read(2), d = read(3);
  const Vector even_low = interleave<0>(a, c, kPlaces), even_high = interleave<1>(a, c, kPlaces);
  const Vector odd_low = interleave<0>(b, d, kPlaces), odd_high = interleave<1>(b, d, kPlaces);
  write(0, interleave<0>(even_low, odd_low, kPlaces));
  write(1, interleave<1>(even_low, odd_low, kPlaces));
  write(2, interleave<0>(even_high, odd_high, kPlaces));
  write(3, interleave<1>(even_high, odd_high, kPlaces));
}

}  // namespace moe::cpu
