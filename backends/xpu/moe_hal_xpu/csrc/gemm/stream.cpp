#include "gemm/gemm.h"
#include "moe_hal/gpu/gemm/streaming.h"

namespace moe::xpu {

bool can_stream(const Product& product) { return streaming::fits<Math>(product); }

void multiply_streaming(const Product& product, Device& device) { streaming::multiply(product, device); }

}  // namespace moe::xpu
