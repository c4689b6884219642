// Codes whose rows are not contiguous are *staged*: copied, a strip at a time, into a buffer in the usual layout.
// So no kernel knows of them, and they give the bits of that layout.
#pragma once

#include "gemm/product.h"

namespace moe::cpu {

// A wider strip reads longer runs of transposed codes; a narrower one stays in the L2 cache.
constexpr int64_t kStagedColumns = 256;

inline bool needs_staging(const Matrix& matrix) { return matrix.quantized() && !matrix.data.has_contiguous_rows(); }

// The bytes of buffer that any strip of this weight needs. A kernel may read a little past its last row.
inline int64_t staging_size(const Weight& weight, bool untransposed) {
  const Matrix matrix = Matrix::of_expert(weight, 0, untransposed);
  return needs_staging(matrix) ? matrix.bytes_for(kStagedColumns * matrix.depth()) + 4 * kVectorBytes : 0;
}

// The strip as kernels see it, once `stage` has filled the buffer. Only its own codes can be read through it.
Strip staged_view(const Strip& strip, const char* buffer);

// Copies the codes of a strip of up to kStagedColumns.
void stage(const Strip& strip, char* buffer);

}  // namespace moe::cpu
