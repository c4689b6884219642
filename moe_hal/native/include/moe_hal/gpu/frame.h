// What a GEMM kernel knows of its product, apart from the weight: which tile is a block's, where that tile's rows come
// from, and where its sums go.
#pragma once

#include "moe_hal/gpu/epilogue.h"
#include "moe_hal/gpu/weights.h"

namespace moe::gpu {

// Which row of the input each row of a product is: itself, or the token of a sorted route, which saves a gather.
struct RowSources {
  const int32_t* routes = nullptr;
  Divisor top_k{1};

  MOE_INLINE int32_t operator[](int32_t row) const { return routes ? routes[row] / top_k : row; }
};

inline RowSources sources_of(const Product& product) { return {product.order.as<int32_t>(), Divisor(product.top_k)}; }

template <class Math, Neighbours kNeighbours = Neighbours::kShareWeights>
struct Frame {
  Tensor rows;
  RowSources sources;
  RowSchedule<kNeighbours> schedule;
  Epilogue<Math> epilogue;

  Frame(const Product& product, int height, int width)
      : rows(product.rows), sources(sources_of(product)), schedule(product, height, width), epilogue(product) {}
};

// The rows' type. Beside a dense weight of `Number`s the compiler knows it. Beside codes it is a branch that all
// threads take alike, which costs little and spares two thirds of the kernels.
template <class Number>
MOE_INLINE DType input_dtype(const Tensor& rows) {
  if (std::is_same_v<Number, Float32>) return DType::kFloat32;
  if (std::is_same_v<Number, Bfloat16>) return DType::kBfloat16;
  return std::is_same_v<Number, Float16> ? DType::kFloat16 : rows.dtype;
}

}  // namespace moe::gpu
