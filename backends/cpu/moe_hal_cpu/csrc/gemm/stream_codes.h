// Streaming quantised weights (on AVX2, 16-bit floats too) for a few input rows, which would not repay a panel.
//
// Only a few neighbouring weight rows, the *streams*, are open at a time, while the rows after them are prefetched in
// address order. They pass through a small ring (gemm/feeds.h) into the sums (gemm/spans.h).
#pragma once

#include "gemm/feeds.h"
#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// The rows whose sums fit the registers, and the most that do not repay decoding into a panel.
#ifdef MOE_FEEDS_FP16
constexpr int kPassRows = kTileRows, kMostCodeRows = 2 * kPassRows;
#else
constexpr int kPassRows = kRegisters / 4, kMostCodeRows = kPassRows;
#endif

// Whether this is the quickest way for a matrix whose groups fit the blocks.
inline bool suits_stream_codes(const Matrix& matrix, int rows, int64_t columns) {
  bool suits = matrix.quantized();
#ifdef MOE_FEEDS_FP16
  // 16-bit floats are codes too. This reads memory less well than gemm/stream_dense.h, but multiplies better.
  const DType dtype = matrix.data.dtype;
  suits |= dtype == DType::kFloat16 || (dtype == DType::kBfloat16 && rows > 2 && rows <= kPassRows);
#endif
  const bool gapless = matrix.data.row_stride == matrix.bytes_for(matrix.columns);
  return suits && gapless && rows <= kMostCodeRows && columns % kCodeStreams == 0;
}

// Like Product::multiply.
template <class Math>
void stream_codes(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums);

}  // namespace moe::cpu
