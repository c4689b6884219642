// Streaming dense weights that are summed down their columns, for a few input rows.
//
// Lanes already lie along the weight rows, so nothing is transposed. A chunk's weight rows are read side by side across
// the strip, while the next chunk's are prefetched, and the chains' sums wait in the L1 cache. The chains are those of
// gemm/tile.h, so the bits are the same.
#pragma once

#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

constexpr int kMostDownRows = kTileRows;

inline bool suits_stream_down(const Matrix& matrix, int rows, int64_t columns) {
  const bool plain = matrix.sums_down_columns && !matrix.quantized() && matrix.data.has_contiguous_rows();
  return plain && rows <= kMostDownRows && columns % kTileColumns == 0;
}

// Like Product::multiply.
template <class Math>
void stream_down(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums);

}  // namespace moe::cpu
