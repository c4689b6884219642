// A grouped product, as the host describes it to a backend's GEMM kernels.
#pragma once

#include <utility>

#include "moe_hal/gpu/packed.h"

namespace moe::gpu {

// out = rows · Wᵀ + bias for each expert's run of rows, and perhaps an activation of that.
struct Product {
  Tensor rows, offsets;
  Weight weight;
  Tensor bias;
  Tensor out;  // May be left out if `hidden` is given.

  bool untransposed = false;  // rows · W instead.
  Tensor order = {};          // If given, row r is rows[order[r] / top_k].
  int64_t top_k = 1;
  Tensor hidden = {};  // If given, it takes the activation.
  Activation activation = {};
  bool zero_tail = true;    // Whether anything reads the rows after the last run.
  int64_t likely_tail = 0;  // A guess at their number, for choosing a kernel.

  int64_t height() const { return order ? order.size[0] : rows.size[0]; }
  int64_t width() const { return untransposed ? weight.columns() : weight.rows(); }
  int64_t depth() const { return rows.size[1]; }
  int64_t likely_rows() const { return height() - likely_tail; }
};

inline Product product_of(const GroupedGemmArgs& args) {
  return {args.rows, args.offsets, args.weight, args.bias, args.out, args.untransposed != 0};
}

// Kernels load along a weight's last axis, so a transposed view is read as the matrix that it views.
inline void face_memory_order(Product& product) {
  Tensor& data = product.weight.data;
  if (product.weight.format != Format::kDense || data.stride[1] != 1 || data.stride[2] == 1) return;
  std::swap(data.size[1], data.size[2]);
  std::swap(data.stride[1], data.stride[2]);
  product.untransposed = !product.untransposed;
}

// Whether the last axis is contiguous, and each of its rows starts at a multiple of `alignment` bytes.
inline bool has_aligned_rows(const Tensor& tensor, int last_axis, int alignment = kWidestAccess) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis < last_axis; axis++) {
    if (tensor.size[axis] > 1) bits |= tensor.stride[axis] * bytes_of(tensor.dtype);
  }
  return tensor.stride[last_axis] == 1 && bits % alignment == 0;
}

// Sizes are counted in 32 bits, with room to step past their ends. Addresses never are.
template <class Device>
void require_countable(int64_t height, int64_t width, int64_t depth, Device& device) {
  if (greater(height, greater(width, depth)) > INT32_MAX - (1 << 16)) device.fail("an axis is too long for 32 bits");
}

}  // namespace moe::gpu
