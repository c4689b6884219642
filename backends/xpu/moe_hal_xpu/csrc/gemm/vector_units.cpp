#include "gemm/gemm.h"
#include "moe_hal/gpu/gemm/tiled.h"
#include "moe_hal/gpu/gemm/vector_engine.h"
#include "moe_hal/gpu/gemm/weight_grad.h"

namespace moe::xpu {

using VectorUnits = tile::VectorUnits<kVectorTileRows>;

void multiply_tiled(const Product& product, Device& device) { tile::multiply_in_tiles<VectorUnits>(product, device); }

void weight_grad_tiled(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  tile::weight_grad_in_tiles<VectorUnits>(args, scratch, device);
}

}  // namespace moe::xpu
