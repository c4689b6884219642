#include "gemm/gemm.h"

namespace moe::metax {
namespace {

// Up to here a weight costs more to fetch than to multiply, and a tile would be mostly empty.
constexpr int64_t kMostStreamedRowsPerExpert = 8;
// From here a few tiles take long enough to be worth sharing out, as a router's do.
constexpr int64_t kDeep = 256;

bool prefers_streaming(const Product& product) {
  return product.likely_rows() <= kMostStreamedRowsPerExpert * product.weight.experts() ||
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
