// The kernel for a few input rows and dense weights, which go from memory through registers straight into the sums.
//
// A strip's weight rows are cut into equal runs, the *streams*, and each lane works through one. So memory is read in a
// few long sequences, which hardware prefetchers follow best.
#pragma once

#include <algorithm>

#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// Streams often share a cache set, which may have only 8 ways.
constexpr int kDenseStreams = std::max(kLanes, 8);
// The sums may take half the registers. More than twelve rows gain little, and are slow to compile.
constexpr int kMostDenseRows = std::min(kRegisters / 2 * kLanes / kDenseStreams, 12);

inline bool suits_stream_dense(const Matrix& matrix, int rows, int64_t columns) {
  const bool whole_vectors = matrix.bytes_for(matrix.columns) % kVectorBytes == 0;
  return !matrix.quantized() && whole_vectors && rows <= kMostDenseRows && columns % kDenseStreams == 0;
}

// Like Product::multiply.
template <class Math>
void stream_dense(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums);

}  // namespace moe::cpu
