// What the host asks of the GEMM kernels. Each kind has a source of its own, so that they compile side by side.
#pragma once

#include "dialect.h"  // The vendor's, which must come before any of ours.
#include "moe_hal/cuda_dialect/device.h"
#include "moe_hal/gpu/product.h"

namespace moe::cuda_dialect {

// These two choose between streaming and the kernels below.
void multiply(Product product, Device& device);
void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

void multiply_on_vector_units(const Product& product, Device& device);
void weight_grad_on_vector_units(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

// They give false, with nothing queued, for what they cannot take.
bool try_matrix_units(const Product& product, Device& device);
bool try_matrix_units(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

}  // namespace moe::cuda_dialect
