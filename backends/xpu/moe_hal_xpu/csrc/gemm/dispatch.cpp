// Which kernel computes a grouped product.

#include "gemm/gemm.h"
#include "moe_hal/gpu/gemm/tile.h"
#include "moe_hal/gpu/run_sums.h"
#include "xmx/xmx.h"

namespace moe::xpu {
namespace {

// Up to this many rows to an expert, on average, the time goes into reading weights and not into arithmetic.
constexpr int64_t kFewRowsPerExpert = 4, kFewRows = 16;
// A router's weight is one small matrix, which may make too few tiles to occupy a card.
constexpr int64_t kFewTiles = 8;

bool suits_streaming(const Product& product) {
  const int64_t experts = product.weight.experts();
  const int64_t tiles = ceil_div(product.height(), kVectorTileRows) * ceil_div(product.width(), tile::kColumns);
  return product.likely_rows() <= greater(kFewRows, kFewRowsPerExpert * experts) || (experts == 1 && tiles < kFewTiles);
}

}  // namespace

void multiply(Product product, Device& device) {
  require_countable(product.height(), product.width(), product.depth(), device);
  if (xmx::takes(product, device)) return xmx::multiply(product, device);
  face_memory_order(product);
  if (suits_streaming(product) && can_stream(product)) return multiply_streaming(product, device);
  multiply_tiled(product, device);
}

void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  require_countable(args.out.size[1], args.out.size[2], greater(args.rows.size[0], args.out.size[0]), device);
  if (args.grad.size[1] == 1) return sum_runs(args, device);
  if (xmx::takes(args, device)) return xmx::weight_grad(args, device);
  weight_grad_tiled(args, scratch, device);
}

}  // namespace moe::xpu
