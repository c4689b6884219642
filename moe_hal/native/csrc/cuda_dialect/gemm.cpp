// Which kernel computes a grouped product.

#include "moe_hal/cuda_dialect/gemm.h"
#include "moe_hal/gpu/gemm/streaming.h"
#include "moe_hal/gpu/gemm/tile.h"
#include "moe_hal/gpu/run_sums.h"

namespace moe::cuda_dialect {
namespace {

// Up to here a weight costs more to fetch than to multiply, and a tile would be mostly empty.
constexpr int64_t kMostStreamedRowsPerExpert = 8;
// From here a few tiles take long enough to be worth sharing out, as a router's do.
constexpr int64_t kDeep = 256;

bool prefers_streaming(const Product& product) {
  const int64_t tiles = ceil_div(product.height(), tile::kColumns) * ceil_div(product.width(), tile::kColumns);
  return product.likely_rows() <= kMostStreamedRowsPerExpert * product.weight.experts() ||
         (product.depth() >= kDeep && 2 * tiles < kFewBlocks);
}

}  // namespace

void multiply(Product product, Device& device) {
  require_countable(product.height(), product.width(), product.depth(), device);
  face_memory_order(product);
  if (prefers_streaming(product) && streaming::fits<Math>(product)) return streaming::multiply(product, device);
  if (!try_matrix_units(product, device)) multiply_on_vector_units(product, device);
}

void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  require_countable(args.out.size[1], args.out.size[2], greater(args.rows.size[0], args.out.size[0]), device);
  if (args.out.size[1] == 1) return sum_runs(args, device);
  if (!try_matrix_units(args, scratch, device)) weight_grad_on_vector_units(args, scratch, device);
}

}  // namespace moe::cuda_dialect
