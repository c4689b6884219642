// Product's work in integer arithmetic.
#pragma once

#include "gemm/product.h"

namespace moe::cpu {

// How many bits input rows of this type are rounded to for these weights, or 0 if they stay floats.
inline int integer_bits(DType rows, const Matrix& matrix) {
  if (!matrix.quantized() || matrix.format == Format::kFp8 || matrix.sums_down_columns) return 0;
  if (matrix.quantize_activations) return 8;
  // A longer group has more codes near zero, which leave too many of fp16's results unproved (inputs.h).
  constexpr int64_t kLongestFp16Group = 128;
  return rows == DType::kBfloat16 || (rows == DType::kFloat16 && matrix.block_columns <= kLongestFp16Group) ? 16 : 0;
}

// A view of a thread's workspace, for `count` input rows.
struct IntegerProduct {
  Words* workspace;
  const Line* inputs;
  int count, bits;

  // In vectors.
  static int64_t workspace_size(int64_t rows, int64_t depth);

  // Rounds the input rows for weights of this form. Returns what `has_tiny_input` would.
  bool pack(const Matrix& matrix) const;
  // Like Product::multiply.
  void multiply(const Strip& strip, const Strip* next, Sums sums) const;
};

}  // namespace moe::cpu
