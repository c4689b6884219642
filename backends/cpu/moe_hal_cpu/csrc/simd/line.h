// Reading and writing runs of fp32, bf16 or fp16 elements, with any stride, as vectors of fp32.
#pragma once

#include <type_traits>

#include "simd/vector.h"

namespace moe::cpu {

// The nearest bf16, in each word's high 16 bits. The low 16 bits are left dirty.
MOE_INLINE Words round_to_bf16(Floats values) {
  const Words bits = Words(values);
  return values == values ? bits + 0x7FFF + (bits >> 16 & 1) : Words{} + 0x7FC00000;
}

struct Line {
  char* data;
  DType dtype;
  int64_t stride;  // In elements.

  MOE_INLINE static Line of_floats(float* data, int64_t stride = 1) {
    return {reinterpret_cast<char*>(data), DType::kFloat32, stride};
  }

  MOE_INLINE static Line row_of(const Tensor& matrix, int64_t row) {
    return {matrix.as<char>() + row * matrix.stride[0] * bytes_of(matrix.dtype), matrix.dtype, matrix.stride[1]};
  }

  MOE_INLINE char* at(int64_t index) const { return data + index * stride * bytes_of(dtype); }
  MOE_INLINE Line from(int64_t index, int64_t step = 1) const { return {at(index), dtype, stride * step}; }

  // Elements `index` onward in the first `count` lanes, and zeros in the rest.
  MOE_INLINE Floats read(int64_t index, int count) const {
    return count == kLanes && stride == 1 ? read_vector(dtype, at(index)) : read_lanes(dtype, at(index), stride, count);
  }

  MOE_INLINE void write(int64_t index, int count, Floats values) const {
    if (count == kLanes && stride == 1) return write_vector(dtype, at(index), values);
    write_lanes(dtype, at(index), stride, count, values);
  }

  MOE_INLINE static Floats read_vector(DType dtype, const char* from) {
    if (dtype == DType::kBfloat16) return Floats(load_shorts(from) << 16);
    return dtype == DType::kFloat32 ? load<Floats>(from) : load_fp16(from);
  }

  MOE_INLINE static void write_vector(DType dtype, char* to, Floats values) {
    if (dtype == DType::kBfloat16) return store_shorts(to, round_to_bf16(values) >> 16);
    return dtype == DType::kFloat32 ? store(to, values) : store_fp16(to, values);
  }

 private:
  __attribute__((noinline)) static Floats read_lanes(DType dtype, const char* from, int64_t stride, int count) {
    char lanes[kVectorBytes] = {};
    copy_elements(bytes_of(dtype), from, stride, lanes, 1, count);
    return read_vector(dtype, lanes);
  }

  __attribute__((noinline)) static void write_lanes(DType dtype, char* to, int64_t stride, int count, Floats values) {
    char lanes[kVectorBytes];
    write_vector(dtype, lanes, values);
    copy_elements(bytes_of(dtype), lanes, 1, to, stride, count);
  }

 public:
  // Copies the bits of 2-byte or 4-byte elements.
  static void copy_elements(int64_t bytes, const char* from, int64_t from_stride, char* to, int64_t to_stride,
                            int64_t count) {
    if (bytes == 4) {
      for (int64_t i = 0; i < count; i++) store(to + 4 * i * to_stride, load<uint32_t>(from + 4 * i * from_stride));
    } else {
      for (int64_t i = 0; i < count; i++) store(to + 2 * i * to_stride, load<uint16_t>(from + 2 * i * from_stride));
    }
  }
};

// Calls body(dtype) with the type as a compile-time constant, so that its loops hold no test of it.
template <class Body>
MOE_INLINE void with_float_dtype(DType dtype, Body body) {
  if (dtype == DType::kBfloat16) return body(std::integral_constant<DType, DType::kBfloat16>{});
  if (dtype == DType::kFloat16) return body(std::integral_constant<DType, DType::kFloat16>{});
  body(std::integral_constant<DType, DType::kFloat32>{});
}

// Calls body(index, count) for each vector of `size` elements. Whole vectors get a constant count.
template <class Body>
MOE_INLINE void for_vectors(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, kLanes);
  if (index < size) body(index, static_cast<int>(size - index));
}

}  // namespace moe::cpu
