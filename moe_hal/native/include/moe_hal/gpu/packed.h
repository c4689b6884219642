// A short run of numbers as memory holds them, moved in one wide access wherever its address allows.
//
// Loading is apart from decoding, so that a kernel can have many loads in flight before it waits for the first.
#pragma once

#include <type_traits>

#include "moe_hal/gpu/numbers.h"

namespace moe::gpu {

constexpr int kWidestAccess = 16;  // Bytes.

template <class Number>
constexpr int kWidestRun = 8 * kWidestAccess / Number::kBits;

// It may alias, since it is laid over arrays of floats as well as of their bits.
template <class Number, int kCount = kWidestRun<Number>>
struct __attribute__((may_alias)) Packed {
  using Unit = typename Number::Unit;
  static constexpr int kWords = kCount * Number::kBits / 32;
  static constexpr int kAlignment = lesser(4 * kWords, kWidestAccess);
  static constexpr int kPerWord = 32 / Number::kBits;
  static constexpr int kUnitBits = 8 * sizeof(Unit);
  static constexpr int kPerUnit = kUnitBits / Number::kBits;

  alignas(kAlignment) uint32_t words[kWords];

  // An index must be known at compile time, or the words leave their registers.
  MOE_INLINE float operator[](int index) const {
    if constexpr (std::is_same_v<Number, E4m3> || std::is_base_of_v<E2m1, Number>) {
      return Number::decode(words[index / kPerWord], index % kPerWord);
    } else {
      return Number::decode(words[index / kPerWord] >> index % kPerWord * Number::kBits);
    }
  }

  MOE_INLINE void decode(float* values) const {
    MOE_UNROLL
    for (int i = 0; i < kCount; i++) values[i] = (*this)[i];
  }

  MOE_INLINE static Packed encode(const float* values) {
    Packed packed = {};
    MOE_UNROLL
    for (int i = 0; i < kCount; i++)
      packed.words[i / kPerWord] |= Number::encode(values[i]) << i % kPerWord * kUnitBits;
    return packed;
  }

  // The caller knows that the run is whole, contiguous and aligned.
  MOE_INLINE static Packed load_wide(const Unit* from) { return *reinterpret_cast<const Packed*>(from); }

  // Reads the first `count` numbers, be that fewer than none or more than fit. The others' bits are zero.
  MOE_INLINE static Packed load(const Unit* from, int64_t stride, int64_t count) {
    if (count >= kCount && stride == 1 && is_aligned(from)) return load_wide(from);
    const int units = units_in(count);
    Packed packed = {};
    MOE_KEEP_LOOP
    for (int unit = 0; unit < units; unit++) {
      const uint32_t bits = uint32_t{from[unit * stride]} << unit * kUnitBits % 32;
      MOE_UNROLL
      for (int word = 0; word < kWords; word++) packed.words[word] |= word == unit * kUnitBits / 32 ? bits : 0;
    }
    return packed;
  }

  // Writes the first `count` numbers, contiguously.
  MOE_INLINE void store(Unit* to, int64_t count) const {
    if (count >= kCount && is_aligned(to)) {
      *reinterpret_cast<Packed*>(to) = *this;
      return;
    }
    MOE_UNROLL
    for (int i = 0; i < kCount; i++) {
      if (i < count) to[i] = static_cast<Unit>(words[i / kPerWord] >> i % kPerWord * kUnitBits);
    }
  }

 private:
  MOE_INLINE static bool is_aligned(const Unit* at) { return reinterpret_cast<uintptr_t>(at) % kAlignment == 0; }
  MOE_INLINE static int units_in(int64_t count) {
    return static_cast<int>(greater<int64_t>(0, lesser<int64_t>(count, kCount))) / kPerUnit;
  }
};

// The run that starts at [row, column] of a matrix, cut short by the end of its row.
template <class Number, int kCount = kWidestRun<Number>>
MOE_INLINE Packed<Number, kCount> load_run(const Tensor& matrix, int64_t row, int64_t column) {
  const auto* from = matrix.as<typename Number::Unit>() + offset_of(matrix, row, column);
  return Packed<Number, kCount>::load(from, matrix.stride[1], matrix.size[1] - column);
}

// The same run of a matrix of any float type, decoded. It waits for its load, so it is not for inner loops.
template <int kCount>
MOE_INLINE void load_floats(const Tensor& matrix, int64_t row, int64_t column, float* values) {
  if (matrix.dtype == DType::kFloat32) return load_run<Float32, kCount>(matrix, row, column).decode(values);
  const auto run = load_run<Bfloat16, kCount>(matrix, row, column);
  if (matrix.dtype == DType::kBfloat16) return run.decode(values);
  bit_cast<Packed<Float16, kCount>>(run).decode(values);
}

// Rounds the first `count` of `kCount` values into a contiguous tensor of any float type.
template <int kCount>
MOE_INLINE void store_floats(const Tensor& tensor, int64_t offset, const float* values, int64_t count) {
  if (tensor.dtype == DType::kFloat32) {
    Packed<Float32, kCount>::encode(values).store(tensor.as<uint32_t>() + offset, count);
  } else if (tensor.dtype == DType::kBfloat16) {
    Packed<Bfloat16, kCount>::encode(values).store(tensor.as<uint16_t>() + offset, count);
  } else {
    Packed<Float16, kCount>::encode(values).store(tensor.as<uint16_t>() + offset, count);
  }
}

}  // namespace moe::gpu
