// What the host asks of the GEMM kernels.
#pragma once

#include "device.h"

namespace moe::metax {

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
  int64_t all_experts = 0;  // Those that the rows are spread over, if some are on other cards.

  int64_t height() const { return order ? order.size[0] : rows.size[0]; }
  int64_t width() const { return untransposed ? weight.columns() : weight.rows(); }
  int64_t depth() const { return rows.size[1]; }
};

// Chooses between the two kernels below.
void multiply(Product product, Device& device);

void multiply_in_tiles(const Product& product, Device& device);
int64_t count_full_tiles(const Product& product);

void multiply_streaming(const Product& product, Device& device);
bool can_stream(const Product& product);

void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

// Sizes are counted in 32 bits, with room to step past their ends. Addresses never are.
inline void require_countable(int64_t height, int64_t width, int64_t depth, Device& device) {
  if (greater(height, greater(width, depth)) > INT32_MAX - (1 << 16)) device.fail("an axis is too long for 32 bits");
}

// Fewer blocks than this leave much of a card's hundred or so processors idle.
constexpr int64_t kFewBlocks = 64;

}  // namespace moe::metax
