#include "gemm/gemm.h"

#include <utility>

namespace moe::metax {
namespace {

// Up to here a weight costs more to fetch than to multiply, and a tile would be mostly empty.
constexpr int64_t kMostStreamedRowsPerExpert = 8;
// From here a few tiles take long enough to be worth sharing out, as a router's do.
constexpr int64_t kDeep = 256;

// Kernels read along a weight's last axis, so a transposed view is read as the matrix that it views.
void face_memory_order(Product& product) {
  Tensor& data = product.weight.data;
  if (product.weight.format != Format::kDense || data.stride[1] != 1 || data.stride[2] == 1) return;
  std::swap(data.size[1], data.size[2]);
  std::swap(data.stride[1], data.stride[2]);
  product.untransposed = !product.untransposed;
}

bool prefers_streaming(const Product& product) {
  const int64_t experts = greater(product.weight.experts(), product.all_experts);
  return product.height() <= kMostStreamedRowsPerExpert * experts ||
         (product.depth() >= kDeep && 2 * count_full_tiles(product) < kFewBlocks);
}

}  // namespace

void multiply(Product product, Device& device) {
  require_countable(product.height(), product.width(), product.depth(), device);
  face_memory_order(product);
  if (prefers_streaming(product) && can_stream(product)) return multiply_streaming(product, device);
  multiply_in_tiles(product, device);
}

}  // namespace moe::metax
