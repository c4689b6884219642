// One thread's GEMM: pack some input rows once, then multiply them by any columns of a matrix.
#pragma once

#include <optional>

#include "gemm/matrix.h"
#include "threads.h"

namespace moe::cpu {

// The most input rows at a time, which is enough to repay packing the panels.
constexpr int64_t kMostBlockRows = 192;

// Some of a matrix's output columns.
struct Strip {
  Matrix matrix;
  Range columns;
};

// Row-major fp32 results, with room to round each row up to whole tiles.
struct Sums {
  float* data;
  int64_t stride;
  MOE_INLINE float* row(int64_t row) const { return data + row * stride; }
};

class Product {
 public:
  // The vectors of workspace that it needs for this many rows of this depth.
  static int64_t workspace_size(DType dtype, int64_t rows, int64_t depth);

  Product(DType dtype, Words* workspace) : dtype_(dtype), workspace_(workspace) {}

  // Whether the kernel needs a wide strip to read long runs of memory. If not, it is given one tile at a time.
  bool prefers_wide_strips(const Matrix& matrix, int rows) const;

  // Starts a new set of input rows, for this matrix. Then call `pack_rows` or `pack_columns`.
  void reset(int64_t rows, const Matrix& matrix);
  // line_of(row) is each input row. It must outlast the multiplying.
  template <class LineOf>
  void pack_rows(LineOf line_of) {
    for (int row = 0; row < rows_; row++) inputs_[row] = line_of(row);
    pack_inputs();
  }
  // The input rows are the output columns of `strip`.
  void pack_columns(const Strip& strip);

  // Writes the packed rows times `strip`. `next`, if given, is fetched into the cache meanwhile.
  void multiply(const Strip& strip, const Strip* next, Sums sums);

 private:
  void pack_inputs();
  void pack_row(int row, Line values, Line upcoming);

  DType dtype_;
  Words* workspace_;
  int rows_ = 0;
  Matrix matrix_;
  int integer_bits_ = 0;            // 0 for float arithmetic.
  std::optional<bool> tiny_input_;  // Found when quantised weights first ask.
  Line inputs_[kMostBlockRows];
};

}  // namespace moe::cpu
