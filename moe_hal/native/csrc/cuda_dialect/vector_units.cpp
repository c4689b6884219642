#include "moe_hal/cuda_dialect/gemm.h"
#include "moe_hal/gpu/gemm/tiled.h"
#include "moe_hal/gpu/gemm/vector_engine.h"
#include "moe_hal/gpu/gemm/weight_grad.h"

namespace moe::cuda_dialect {

using Engine = tile::VectorUnits<128>;

void multiply_on_vector_units(const Product& product, Device& device) {
  tile::multiply_in_tiles<Engine>(product, device);
}

void weight_grad_on_vector_units(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  tile::weight_grad_in_tiles<Engine>(args, scratch, device);
}

}  // namespace moe::cuda_dialect
