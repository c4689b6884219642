// The tiled GEMM on the vector units, in fp32. It runs on every device.
//
// A lane keeps two columns of its sub-group's patch. So all lanes read the same left values, which is one load for the
// sub-group, and neighbouring right values.

#include "gemm/tiling.h"

namespace moe::xpu {

class VectorEngine {
 public:
  using Number = Float32;
  using Dense = FloatReader;

  MOE_INLINE explicit VectorEngine(const Block&) {}

  MOE_INLINE void add_product(const Block& block, Panels<Number>& panels, Patch patch) {
    MOE_KEEP_LOOP
    for (int depth = 0; depth < kTileDepth; depth += kStep) {
      const uint32_t* const lefts = &panels.left(patch.row, depth);
      float right[kStep][kColumns];
      MOE_UNROLL
      for (int k = 0; k < kStep; k++) {
        MOE_UNROLL
        for (int c = 0; c < kColumns; c++)
          right[k][c] = Number::decode(panels.right(column(block, patch, c), depth + k));
      }
      MOE_UNROLL
      for (int r = 0; r < kPatchRows; r++) {
        MOE_UNROLL
        for (int k = 0; k < kStep; k++) {
          const float left = Number::decode(lefts[r * Panels<Number>::kLeftWords + k]);
          MOE_UNROLL
          for (int c = 0; c < kColumns; c++) sums_[r][c] = sycl::fma(left, right[k][c], sums_[r][c]);
        }
      }
    }
  }

  MOE_INLINE void store(const Block& block, TileSums& to, Patch patch) const {
    MOE_UNROLL
    for (int r = 0; r < kPatchRows; r++) {
      MOE_UNROLL
      for (int c = 0; c < kColumns; c++) to[patch.row + r][column(block, patch, c)] = sums_[r][c];
    }
  }

 private:
  static constexpr int kColumns = kPatchColumns / kLanes, kStep = 4;

  MOE_INLINE static int column(const Block& block, Patch patch, int c) {
    return patch.column + c * kLanes + block.lane();
  }

  float sums_[kPatchRows][kColumns] = {};
};

void multiply_tiled(const Product& product, Device& device) { multiply_with<VectorEngine>(product, device); }

void weight_grad_tiled(const GroupedWeightGradArgs& args, Device& device) {
  weight_grad_with<VectorEngine>(args, device);
}

}  // namespace moe::xpu
