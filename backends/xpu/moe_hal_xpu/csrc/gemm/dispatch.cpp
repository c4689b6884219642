// Which kernel computes a grouped product.

#include "gemm/tiling.h"
#include "moe_hal/gpu/run_sums.h"

namespace moe::xpu {
namespace {

// Up to this many rows to an expert, on average, the time goes into reading weights and not into arithmetic.
constexpr int64_t kFewRowsPerExpert = 4, kFewRows = 16;
// A router's weight is one small matrix, which may make too few tiles to occupy a card.
constexpr int64_t kFewTiles = 8;

bool suits_streaming(const Product& product) {
  const int64_t rows = product.groups.rows, experts = product.groups.experts;
  const int64_t tiles = ceil_div(rows, kTileRows) * product.epilogue.strips(kTileColumns);
  return rows <= greater(kFewRows, kFewRowsPerExpert * experts) || (experts == 1 && tiles < kFewTiles);
}

// Kernels load along a weight's last axis, so a transposed view is turned back.
void put_contiguous_axis_last(Product& product) {
  Tensor& data = product.weight.data;
  if (product.weight.format != Format::kDense || data.stride[2] == 1 || data.stride[1] != 1) return;
  std::swap(data.size[1], data.size[2]);
  std::swap(data.stride[1], data.stride[2]);
  product.along_depth = !product.along_depth;
}

}  // namespace

void multiply(Product product, Device& device) {
  put_contiguous_axis_last(product);
  if (suits_streaming(product) && can_stream(product)) return multiply_streaming(product, device);
  if (can_use_xmx(product.rows.dtype, device)) return multiply_xmx(product, device);
  multiply_tiled(product, device);
}

MOE_EXPORT int64_t moe_grouped_gemm(const GroupedGemmArgs* args, const Launch* launch) {
  return Device::serve(*launch, [&](Scratch&, Device& device) { multiply(product_of(*args), device); });
}

MOE_EXPORT int64_t moe_grouped_weight_grad(const GroupedWeightGradArgs* args, const Launch* launch) {
  return Device::serve(*launch, [&](Scratch&, Device& device) {
    if (args->grad.size[1] == 1) {
      sum_runs(*args, device);
    } else if (can_use_xmx(args->rows.dtype, device)) {
      weight_grad_xmx(*args, device);
    } else {
      weight_grad_tiled(*args, device);
    }
  });
}

}  // namespace moe::xpu
