// The kernel for a few input rows and dense weights that are summed down their columns.
//
// Lanes already lie along the weight rows, so nothing is transposed. A chunk's weight rows are read side by side across
// the strip, while the next chunk's are prefetched. Between chunks, the partial sums are kept in the L1 cache.
#pragma once

#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

constexpr int kMostTransposedRows = kTileRows;

inline bool suits_stream_transposed(const Matrix& matrix, int rows, int64_t columns) {
  const bool plain = matrix.sums_down_columns && !matrix.quantized() && matrix.data.has_contiguous_rows();
  return plain && rows <= kMostTransposedRows && columns % kTileColumns == 0;
}

// Like Product::multiply.
template <class Math>
void stream_transposed(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums);

}  // namespace moe::cpu
