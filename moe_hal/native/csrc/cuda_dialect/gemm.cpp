// Which kernel computes a grouped product.

#include <atomic>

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

// For the benchmark, which times each kernel beside the rule's choice. See moe_hal/native/tilings.py.
enum Gemm : int { kByRule = -1, kStreaming, kMatrix, kVector, kGemmCount };
constexpr const char* kGemmNames[] = {"streaming", "matrix", "vector"};
std::atomic<int> forced{kByRule}, used{0};

bool prefers_streaming(const Product& product) {
  if (forced != kByRule) return forced == kStreaming;
  const int64_t tiles = ceil_div(product.height(), tile::kColumns) * ceil_div(product.width(), tile::kColumns);
  return product.likely_rows() <= kMostStreamedRowsPerExpert * product.weight.experts() ||
         (product.depth() >= kDeep && 2 * tiles < kFewBlocks);
}

Gemm launch_gemm(const Product& product, Device& device) {
  if (prefers_streaming(product) && streaming::fits<Math>(product)) {
    streaming::multiply(product, device);
    return kStreaming;
  }
  if (forced != kVector && try_matrix_units(product, device)) return kMatrix;
  multiply_on_vector_units(product, device);
  return kVector;
}

}  // namespace

void multiply(Product product, Device& device) {
  require_countable(product.height(), product.width(), product.depth(), device);
  face_memory_order(product);
  used |= 1 << launch_gemm(product, device);
}

void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  require_countable(args.out.size[1], args.out.size[2], greater(args.rows.size[0], args.out.size[0]), device);
  if (args.out.size[1] == 1) return sum_runs(args, device);
  if (forced == kVector || !try_matrix_units(args, scratch, device)) weight_grad_on_vector_units(args, scratch, device);
}

MOE_EXPORT const char* moe_tiling_name(int index) { return index < kGemmCount ? kGemmNames[index] : nullptr; }
MOE_EXPORT int moe_force_tiling(int index) { return forced.exchange(index); }
MOE_EXPORT int moe_take_tilings_used() { return used.exchange(0); }

}  // namespace moe::cuda_dialect
