// A view of one expert's weights, in the caller's memory.
#pragma once

#include <algorithm>

#include "gemm/decoders.h"
#include "threads.h"

namespace moe::cpu {

// A two-dimensional view. Strides count bytes.
struct Grid {
  const char* data = nullptr;
  DType dtype = DType::kByte;
  int64_t row_stride = 0, column_stride = 0;
  const char* end = nullptr;  // Just past the last expert's last element.

  static Grid of_expert(const Tensor& tensor, int64_t expert) {
    if (!tensor) return {};
    const int64_t bytes = bytes_of(tensor.dtype);
    Grid grid{tensor.as<char>() + expert * tensor.stride[0] * bytes, tensor.dtype, tensor.stride[1] * bytes,
              tensor.size[2] == 1 ? bytes : tensor.stride[2] * bytes};
    const int64_t to_last_expert = (tensor.size[0] - 1 - expert) * tensor.stride[0] * bytes;
    grid.end = grid.at(tensor.size[1] - 1, tensor.size[2] - 1) + to_last_expert + bytes;
    return grid;
  }

  MOE_INLINE const char* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  MOE_INLINE Grid transposed() const { return {data, dtype, column_stride, row_stride, end}; }
  MOE_INLINE bool has_contiguous_rows() const { return column_stride == bytes_of(dtype); }
  // A vector may run on into the next row, but not out of the tensor.
  MOE_INLINE bool can_read_vector(int64_t row, int64_t column) const {
    return has_contiguous_rows() && end - at(row, column) >= kLanes * bytes_of(dtype);
  }
  MOE_INLINE Line row(int64_t row) const {
    return {const_cast<char*>(at(row, 0)), dtype, has_contiguous_rows() ? 1 : column_stride / bytes_of(dtype)};
  }
};

// A matrix as a GEMM's second factor. The sum runs along its rows, as in `linear`, or else down its columns.
struct Matrix {
  Format format;
  Grid data, scale, zeros;
  int64_t rows, columns;
  int64_t block_rows, block_columns, part_rows;
  bool sums_down_columns, quantize_activations;
  float factors[2] = {1, 1};  // For each half of the rows. Only NVFP4 has others, and its scales leave them out.

  static Matrix of_expert(const Weight& weight, int64_t expert, bool untransposed) {
    Matrix matrix{weight.format,
                  Grid::of_expert(weight.data, expert),
                  Grid::of_expert(weight.scale, expert),
                  Grid::of_expert(weight.zeros, expert),
                  weight.rows(),
                  weight.columns(),
                  weight.block_rows,
                  weight.block_columns,
                  weight.rows() / weight.parts,
                  untransposed,
                  weight.quantize_activations != 0,
                  {weight.factor_of(expert, 0), weight.factor_of(expert, weight.rows() - 1)}};
    // A transposed view is a contiguous matrix that is summed the other way. That would part the two nibbles of a byte,
    // and blocks that start afresh half way down.
    const bool turns = !matrix.quantized() || (weight.format == Format::kFp8 && matrix.has_even_blocks());
    return turns && !matrix.data.has_contiguous_rows() && weight.data.stride[1] == 1 ? matrix.transposed() : matrix;
  }

  // Some rows of a dense tensor, to be summed over.
  static Matrix of_rows(const Tensor& tensor, int64_t first, int64_t count) {
    const Tensor run{Line::row_of(tensor, first).data,
                     tensor.dtype,
                     {1, count, tensor.size[1]},
                     {0, tensor.stride[0], tensor.stride[1]}};
    return of_expert({Format::kDense, run, {}, {}, 0, 0, 1}, 0, true);
  }

  bool has_even_blocks() const { return part_rows == rows || part_rows % block_rows == 0; }
  Matrix transposed() const {
    return {format,  data.transposed(),  scale.transposed(),  zeros, columns, rows, block_columns, block_rows,
            columns, !sums_down_columns, quantize_activations};
  }

  bool quantized() const { return format != Format::kDense; }
  bool has_factor() const { return factors[0] != 1 || factors[1] != 1; }
  MOE_INLINE float factor(int64_t row) const { return factors[2 * row >= rows]; }
  MOE_INLINE Floats factors_from(int64_t row) const {
    return lane_numbers() < lanes_for(std::max<int64_t>(rows / 2 - row, 0)) ? splat(factors[0]) : splat(factors[1]);
  }
  int64_t depth() const { return sums_down_columns ? rows : columns; }
  int64_t element_bits() const { return has_nibbles(format) ? 4 : 8 * bytes_of(data.dtype); }
  // The bytes that `count` neighbours in a contiguous row take.
  int64_t bytes_for(int64_t count) const { return count * element_bits() / 8; }

  MOE_INLINE int64_t scale_row(int64_t row) const {
    if (block_rows == 1) return row;
    return row < part_rows ? row / block_rows : ceil_div(part_rows, block_rows) + (row - part_rows) / block_rows;
  }

  // Just past the last row that shares this one's scales.
  int64_t block_end(int64_t row) const {
    const int64_t part = row < part_rows ? 0 : part_rows;
    return part + std::min(round_up(row - part + 1, block_rows), part_rows);
  }

  // Scales or zero points from one row of their grid. Lanes past `count` may hold anything.
  MOE_INLINE Floats read_grid(const Grid& grid, int64_t row, int64_t column, int count) const {
    const char* from = grid.at(row, column);
    const bool whole = grid.can_read_vector(row, column);
    if (grid.dtype != DType::kByte)
      return whole ? Line::read_vector(grid.dtype, from) : grid.row(row).read(column, count);
    Words bytes = {};
    if (whole) {
      bytes = load_bytes(from);
    } else {
      for (int lane = 0; lane < count; lane++) bytes[lane] = load<uint8_t>(from + lane * grid.column_stride);
    }
    return widen_bytes(bytes);
  }

  // The values of `count` elements of a row, scaled, as fp32. It is right for any layout, and quick for the usual ones.
  void read_values(int64_t row, int64_t column, int64_t count, float* to) const;

  // The values of one-byte scales or zero points.
  MOE_INLINE Floats widen_bytes(Words bytes) const {
    switch (format) {
      case Format::kInt4:
        return to_floats(Ints(bytes));
      case Format::kMxfp4: {  // Exponents, of which 0 gives a subnormal and 255 NaN.
        const Words bits = bytes << 23;
        return Floats(((bytes + 1) & 0xFE) == 0 ? bits | 0x400000 : bits);
      }
      case Format::kNvfp4:
        return Floats(Fp8::step<0>(bytes, Floats{})) * Fp8::kUnit;
      case Format::kDense:
      case Format::kFp8:
      case Format::kInt8:
        break;  // They have neither.
    }
    __builtin_unreachable();
  }
};

}  // namespace moe::cpu
