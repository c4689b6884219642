// What the host asks of the GEMM kernels.
#pragma once

#include "device.h"
#include "moe_hal/gpu/product.h"

namespace moe::xpu {

// These two launch the kernel that suits the product.
void multiply(Product product, Device& device);
void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

// stream.cpp, for few rows to an expert.
bool can_stream(const Product& product);
void multiply_streaming(const Product& product, Device& device);

// vector_units.cpp, for any shape on any device. A taller tile would not fit 128 registers.
constexpr int kVectorTileRows = 64;
void multiply_tiled(const Product& product, Device& device);
void weight_grad_tiled(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device);

}  // namespace moe::xpu
