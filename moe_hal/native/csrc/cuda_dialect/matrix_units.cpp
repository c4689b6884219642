// The tiled kernels on the dialect's `MatrixInstruction`. They stay off until moe_hal.native has checked them on a
// card.

#include <atomic>

#include "moe_hal/cuda_dialect/gemm.h"
#include "moe_hal/gpu/gemm/matrix_engine.h"
#include "moe_hal/gpu/gemm/tiled.h"
#include "moe_hal/gpu/gemm/weight_grad.h"

namespace moe::cuda_dialect {
namespace {

constexpr int kMostCards = 64;

// For bf16 and for fp16, a bit for each card.
std::atomic<uint64_t> enabled_cards[2];

// Gives what `use(engine)` does, or false if this type has no matrix units on this card.
template <class Instruction, class Use>
bool with_engine(DType dtype, const Device& device, [[maybe_unused]] Use use) {
  const uint64_t cards = dtype == DType::kFloat32 ? 0 : enabled_cards[dtype == DType::kFloat16].load();
  if (device.card() >= kMostCards || !(cards >> device.card() & 1)) return false;
  if constexpr (!std::is_void_v<Instruction>) {
    if (dtype == DType::kBfloat16) return use(tile::MatrixUnits<Instruction, Bfloat16>{});
    return use(tile::MatrixUnits<Instruction, Float16>{});
  } else {
    return false;
  }
}

}  // namespace

bool try_matrix_units(const Product& product, Device& device) {
  return with_engine<MatrixInstruction>(product.rows.dtype, device, [&](auto engine) {
    return tile::multiply_in_tiles<decltype(engine)>(product, device);
  });
}

bool try_matrix_units(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  return args.grad.dtype == args.rows.dtype &&
         with_engine<MatrixInstruction>(args.rows.dtype, device, [&](auto engine) {
           tile::weight_grad_in_tiles<decltype(engine)>(args, scratch, device);
           return true;
         });
}

// It gives 1 if they are now on for some card.
MOE_EXPORT int moe_enable_matrix_units(int is_fp16, uint64_t cards) {
  return (enabled_cards[is_fp16] = std::is_void_v<MatrixInstruction> ? 0 : cards) != 0;
}

}  // namespace moe::cuda_dialect
