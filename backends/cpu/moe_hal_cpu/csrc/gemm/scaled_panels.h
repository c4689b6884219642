// Panels of quantised weights whose scales change within a segment. They are scaled here, and then summed as dense.
#pragma once

#include "gemm/prefetch.h"
#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// For codes that are summed along their rows, in groups of an odd width. Only FP8 has those.
template <class Math>
void scale_along_rows(const Matrix& matrix, Range tile, Range depth, Workspace& space, Prefetcher& prefetcher);

// For codes that are summed down their columns, as in backward.
//
// A lane decodes four neighbouring codes, one for each vector of the tile. So the tile's columns are *dealt*: column c
// is in lane c / 4 of vector c % 4. The sums come out in that order too, and `put_in_order` mends it at the end.
template <class Math>
class DealtPanels {
 public:
  DealtPanels(const Strip& strip, Workspace& space) : strip_(strip), matrix_(strip.matrix), space_(space) {}

  void fill(Range tile, Range depth, Prefetcher& prefetcher);
  void put_in_order(int rows, Sums sums) const;

 private:
  static constexpr int64_t kBlockDepth = kBlockSteps * Math::kValues;

  // Where `space_.groups` has the first row of `depth` for the first of `groups`. They are gathered if need be.
  int64_t place_of(Range groups, Range depth);

  const Strip& strip_;
  const Matrix& matrix_;
  Workspace& space_;
  int64_t gathered_row_ = -1;
  Range gathered_groups_{};
};

}  // namespace moe::cpu
