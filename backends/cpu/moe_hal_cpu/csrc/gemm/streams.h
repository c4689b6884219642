// Reading weights for a few input rows, where memory is the limit and a panel would not repay its cost.
//
// Only a few weight rows, the *streams*, are open at a time. Each is read from end to end, while the rows after them
// are prefetched in address order. Both kernels follow the chains of steps of gemm/tile.h, so the bits are the same.
#pragma once

#include "gemm/prefetch.h"
#include "gemm/product.h"

namespace moe::cpu {

struct Streams {
  const char* weights;
  const char* next;      // The weight rows to be read after these.
  int64_t bytes;         // Of each, with no gap before the next.
  const uint32_t* rows;  // Staged.
  Sums sums;
};

// Fetches a run of memory at the pace of the calls.
struct Pacer {
  const char* next;

  template <int kBytes>
  MOE_INLINE void fetch() {
    MOE_UNROLL
    for (int byte = 0; byte < kBytes; byte += kCacheLine) __builtin_prefetch(next + byte);
    next += kBytes;
  }
};

inline bool can_stream(const Strip& strip, int streams) {
  const Matrix& matrix = strip.matrix;
  return strip.columns.size() % streams == 0 && matrix.data.row_stride == matrix.bytes_for(matrix.columns);
}

// Calls body(streams, column, next matrix, next column) for every kCount columns of a strip.
template <int kCount, class Body>
MOE_INLINE void for_streams(const Strip& strip, const Strip* next, const uint32_t* rows, Sums sums, Body body) {
  const Grid& data = strip.matrix.data;
  for (int64_t column = strip.columns.begin; column < strip.columns.end; column += kCount, sums.data += kCount) {
    const bool moves_on = next && column + kCount == strip.columns.end;
    const Matrix& ahead = moves_on ? next->matrix : strip.matrix;
    const int64_t ahead_column = moves_on ? next->columns.begin : column + kCount;
    body(Streams{data.at(column, 0), ahead.data.at(ahead_column, 0), data.row_stride, rows, sums}, column, ahead,
         ahead_column);
  }
}

}  // namespace moe::cpu
