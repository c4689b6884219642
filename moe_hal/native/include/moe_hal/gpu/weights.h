// Reads runs of a weight's rows in any format: the one decoder that every GEMM of a GPU backend uses.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "moe_hal/gpu/packed.h"

namespace moe::gpu {

// Divides numbers below 2^31 by one that the host knows, with a multiplication. GPUs have no integer divider.
class Divisor {
 public:
  explicit Divisor(int64_t divisor = 1) {
    const uint64_t held = greater<int64_t>(1, lesser<int64_t>(divisor, int64_t{1} << 31));
    while (uint64_t{1} << shift_ < held) shift_++;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - held) << 32) / held + 1);
  }
  MOE_INLINE friend int32_t operator/(int32_t value, const Divisor& by) {
    const uint32_t n = value;
    return (static_cast<uint32_t>(uint64_t{n} * by.multiplier_ >> 32) + n) >> by.shift_;
  }

 private:
  uint32_t multiplier_, shift_ = 0;
};

// Made on the host and copied to the device. `Number` is the format of the weight's data.
template <class Number>
class WeightReader {
 public:
  using Unit = typename Number::Unit;
  static constexpr bool kScaled = Number::kBits < 16;
  template <class Other>
  static constexpr bool kIs = std::is_same_v<Number, Other>;
  static_assert(!kScaled || kIs<E4m3> || kIs<Int4> || kIs<E2m1> || kIs<Int8> || kIs<Nvfp4>,
                "teach `factors`, `scale_of` and `centred` this format's scales and zero points");

  // Scale groups are whole multiples of this, or whole rows, in all but odd grids of FP8.
  static constexpr int kUsualGroup = kIs<Nvfp4> ? 16 : 32;

  struct Row {
    const Unit* data;
    int64_t scales, zeros;  // Offsets into their grids.
    float factor;           // NVFP4's.
  };

  // As they were loaded, so that nothing waits for them until they are used. `inner` is int4's zero point. For NVFP4 it
  // is the group's scale, and `scale` is the row's factor, since the product of those two might overflow by itself.
  struct Factors {
    uint32_t scale, inner;
  };

  template <int kCount>
  struct Run {
    Packed<Number, kCount> codes;
    Factors factors;  // Of the first element.
  };

  explicit WeightReader(const Weight& weight)
      : weight_(weight),
        columns_(weight.columns()),
        block_rows_(weight.block_rows),
        block_columns_(weight.block_columns) {
    if (!kScaled) return;
    part_rows_ = static_cast<int32_t>(weight.rows() / weight.parts);
    part_blocks_ = static_cast<int32_t>(weight.scale.size[1] / weight.parts);
    part_ = Divisor(part_rows_);
  }

  MOE_INLINE const Weight& weight() const { return weight_; }

  MOE_INLINE Row row(int64_t expert, int32_t row) const {
    const Unit* data = weight_.data.as<Unit>() + offset_of(weight_.data, expert, row);
    if (!kScaled) return {data, 0, 0, 0};
    const int32_t part = row / part_, block = part * part_blocks_ + (row - part * part_rows_) / block_rows_;
    // The rows after the last expert's may ask for a row that they never read.
    const float factor = kIs<Nvfp4> ? weight_.factor_of(lesser(expert, weight_.experts() - 1), row) : 0.0f;
    return {data, offset_of(weight_.scale, expert, block), offset_of(weight_.zeros, expert, block), factor};
  }

  // `column` is a multiple of `kCount`. It may lie past the end of the row.
  template <int kCount>
  MOE_INLINE Run<kCount> fetch(const Row& row, int32_t column) const {
    using Codes = Packed<Number, kCount>;
    const int64_t stride = weight_.data.stride[2];
    Run<kCount> run = {Codes::load(row.data + column / Codes::kPerUnit * stride, stride, columns_ - column), {}};
    if (kScaled && column < columns_) run.factors = factors(row, column);
    return run;
  }

  // Whether all elements of any run have the factors of its first.
  template <int kCount>
  MOE_INLINE bool runs_are_even() const {
    return !kScaled || weight_.block_columns % kCount == 0 || weight_.scale.size[2] == 1;
  }

  // Writes a fetched run's values, which are zero past the end of the row.
  template <int kCount>
  MOE_INLINE void decode(const Run<kCount>& run, const Row& row, int32_t column, float* values) const {
    if (!kScaled || (runs_are_even<kCount>() && column + kCount <= columns_)) {
      MOE_UNROLL
      for (int i = 0; i < kCount; i++) values[i] = scaled(run.codes[i], run.factors);
    } else {
      MOE_UNROLL
      for (int i = 0; i < kCount; i++) {
        values[i] = column + i < columns_ ? scaled(run.codes[i], factors(row, column + i)) : 0.0f;
      }
    }
  }

  MOE_INLINE Factors factors(const Row& row, int32_t column) const {
    const int32_t block = column / block_columns_;
    const int64_t at = row.scales + block * weight_.scale.stride[2];
    if (kIs<E2m1>) return {weight_.scale.as<uint8_t>()[at], 0};
    if (kIs<Nvfp4>) return {Float32::encode(row.factor), weight_.scale.as<uint8_t>()[at]};
    Factors found = {load_float_bits(weight_.scale, at), kDefaultZero};
    if (kIs<Int4> && weight_.zeros) {
      found.inner = weight_.zeros.as<uint8_t>()[row.zeros + block * weight_.zeros.stride[2]];
    }
    return found;
  }

  MOE_INLINE float scale_of(Factors factors) const {
    if (kIs<E2m1>) return E8m0::decode(factors.scale);
    return kIs<Nvfp4> ? Float32::decode(factors.scale) : decode_float(weight_.scale.dtype, factors.scale);
  }

  // All of a value but `scale_of`, which is exact in bf16 and in fp16.
  MOE_INLINE static float centred(float code, Factors factors) {
    if (kIs<Nvfp4>) return code * E4m3::decode(factors.inner);
    return kIs<Int4> ? code - static_cast<float>(factors.inner) : code;
  }

  MOE_INLINE float scaled(float code, Factors factors) const {
    return kScaled ? centred(code, factors) * scale_of(factors) : code;
  }

 private:
  static constexpr uint32_t kDefaultZero = 8;

  Weight weight_;
  int64_t columns_;
  Divisor block_rows_, block_columns_, part_;
  int32_t part_rows_ = 0, part_blocks_ = 0;
};

// On the host: calls `use` with the format of a weight's data.
template <class Use>
auto with_weight_type(const Weight& weight, Use use) {
  switch (weight.format) {
    case Format::kDense:
      return with_float_type(weight.data.dtype, use);
    case Format::kFp8:
      return use(E4m3{});
    case Format::kInt4:
      return use(Int4{});
    case Format::kMxfp4:
      return use(E2m1{});
    case Format::kInt8:
      return use(Int8{});
    case Format::kNvfp4:
      return use(Nvfp4{});
  }
  std::abort();
}

}  // namespace moe::gpu
