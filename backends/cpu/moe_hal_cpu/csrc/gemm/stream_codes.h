// The kernel for a few input rows and quantised weights (on AVX2, 16-bit floats too), where a panel would not pay.
//
// It reads a few neighbouring weight rows, the *streams*, at a time, and prefetches the rows after them in address
// order. gemm/packers.h transposes them into a small ring buffer, and gemm/stream_microkernel.h multiplies from there.
#pragma once

#include "gemm/packers.h"
#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// kPassRows rows have sums that fit the registers. Above kMostCodeRows, a panel is quicker.
#ifdef MOE_PACKS_FP16
constexpr int kPassRows = kTileRows, kMostCodeRows = 2 * kPassRows;
#else
constexpr int kPassRows = kLanes == 16 ? 8 : 4, kMostCodeRows = kPassRows;
#endif

// Whether this is the quickest kernel, given that `can_read_words(matrix)`.
inline bool suits_stream_codes(const Matrix& matrix, int rows, int64_t columns) {
  bool suits = matrix.quantized();
#ifdef MOE_PACKS_FP16
  // For 16-bit floats, this kernel reads memory more slowly than gemm/stream_dense.h, but multiplies faster.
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
