// What the host asks of the XMX kernel.
#pragma once

#include "device.h"
#include "moe_hal/gpu/product.h"

namespace moe::xpu::xmx {

// Whether the kernel is on for this type and device, and block messages can read the operands.
bool takes(Product product, const Device& device);
bool takes(const GroupedWeightGradArgs& args, const Device& device);

void multiply(Product product, Device& device);
void weight_grad(const GroupedWeightGradArgs& args, Device& device);

}  // namespace moe::xpu::xmx
