// Panels of quantised weights whose scales change within a segment. They are scaled here, and then summed as dense.
#pragma once

#include <cmath>

#include "gemm/microkernel.h"
#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// For codes that are summed along their rows, in groups of an odd width. Only FP8 has those.
template <class Math>
void scale_along_rows(const Matrix& matrix, Range tile, Range depth, Workspace& space, Prefetcher& prefetcher);

// Whether `DealtPanels` serves. It folds NVFP4's factor into the scales, so that product must be a normal number.
inline bool can_deal(const Matrix& matrix) {
  const auto folds = [](float factor) { return std::abs(factor) >= 0x1p-116f && std::abs(factor) <= 0x1p118f; };
  return matrix.quantized() && matrix.sums_down_columns && folds(matrix.factors[0]) && folds(matrix.factors[1]);
}

// For codes that are summed down their columns, as in backward.
//
// A lane decodes four neighbouring codes, one for each vector of the tile. So the tile's columns are *dealt*: column c
// is in lane c / 4 of vector c % 4. The sums come out in that order too, and `put_in_order` mends it at the end.
template <class Math>
class DealtPanels {
 public:
  static constexpr int kMostDealtRows = 2;

  DealtPanels(const Strip& strip, int rows, Workspace& space)
      : strip_(strip), matrix_(strip.matrix), rows_(rows), space_(space) {}

  // Returns true if it has multiplied the rows itself, as it may for up to kMostDealtRows. If not, it fills the panel.
  bool stream_or_fill(Range tile, Range depth, const DepthBlock& block, Prefetcher& prefetcher);
  void put_in_order(Sums sums) const;

 private:
  static constexpr int64_t kBlockDepth = kBlockSteps * Math::kValues;

  // Makes sure that `space_.groups` holds these, times the decoder's unit and any factor. Returns false if that
  // overflows.
  bool gather(Range groups, Range depth);

  const Strip& strip_;
  const Matrix& matrix_;
  const int rows_;
  Workspace& space_;
  int64_t gathered_row_ = -1;
  Range gathered_groups_{};
  bool folded_ = false;
};

}  // namespace moe::cpu
