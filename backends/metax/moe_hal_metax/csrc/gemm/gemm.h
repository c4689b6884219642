// What the host asks of the GEMM kernels.
#pragma once

#include "device.h"
#include "moe_hal/gpu/product.h"

namespace moe::metax {

// Chooses between the two kernels below.
void multiply(Product product, Device& device);

void multiply_in_tiles(const Product& product, Device& device);
int64_t count_full_tiles(const Product& product);

void multiply_streaming(const Product& product, Device& device);
bool can_stream(const Product& product);

void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

// Fewer blocks than this leave much of a card's hundred or so processors idle.
constexpr int64_t kFewBlocks = 64;

}  // namespace moe::metax
