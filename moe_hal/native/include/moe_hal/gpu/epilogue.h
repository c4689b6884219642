// What every GEMM kernel does with its fp32 sums: add the bias, apply the activation, round and store.
//
// A block computes a strip of `width` places, a power of two up to kThreads. With a gate, a strip holds both
// projections of each of its hidden units, so the pre-activation need not travel through memory.
#pragma once

#include "moe_hal/activations.h"
#include "moe_hal/gpu/schedule.h"

namespace moe::gpu {

template <class Math>
class Epilogue {
 public:
  explicit Epilogue(const Product& product)
      : bias_(product.bias),
        out_(product.out),
        hidden_(product.hidden),
        activate_(product.activation),
        columns_(static_cast<int32_t>(product.width())),
        gated_(hidden_ && product.activation.gated()),
        split_(gated_ && !product.activation.interleaved) {}
  // For sums that are only stored, as a weight gradient's are.
  Epilogue(const Tensor& out, int64_t columns)
      : out_(out), activate_(Activation{}), columns_(static_cast<int32_t>(columns)) {}

  // Whether a strip's places, taken `count` at a time, are whole and aligned runs of columns.
  bool has_runs_of(int count) const { return columns_ % (split_ ? 2 * count : count) == 0; }

  // The column of the product at a strip's place, or -1 past the last.
  MOE_INLINE int32_t column(int width, int32_t strip, int place) const {
    const int part_width = split_ ? width / 2 : width, part = place >= part_width;
    const int32_t part_columns = split_ ? columns_ / 2 : columns_;
    const int32_t within = strip * part_width + place - part * part_width;
    return within < part_columns ? part * part_columns + within : -1;
  }

  // `sum_at(row, place)` reads shared memory. Neighbouring threads store neighbouring columns.
  template <class Block, class SumAt>
  MOE_DEVICE void finish(const Block& block, int width, const Tile& tile, SumAt sum_at) const {
    const int units = units_in(width);
    finish_unit(width, tile, block.thread() & (units - 1), block.thread() / units, kThreads / units, sum_at);
  }

  // A unit is a column, or with a gate a pair of them.
  MOE_INLINE int units_in(int width) const { return gated_ ? width / 2 : width; }

  // One thread's part of `finish`, for a kernel that deals out the units and rows itself.
  template <class SumAt>
  MOE_DEVICE void finish_unit(int width, const Tile& tile, int unit, int first_row, int row_step, SumAt sum_at) const {
    const int units = units_in(width);
    const int gate = gated_ && !split_ ? 2 * unit : unit, up = split_ ? gate + units : gate + 1;
    const int32_t gate_column = column(width, tile.strip, gate), up_column = column(width, tile.strip, up);
    if (gate_column < 0) return;

    const float gate_bias = bias_at(tile, gate_column), up_bias = gated_ ? bias_at(tile, up_column) : 0.0f;
    for (int row = first_row; row < tile.height; row += row_step) {
      const int64_t out_row = tile.out_row + row;
      const float gate_sum = sum_at(row, gate) + gate_bias, up_sum = gated_ ? sum_at(row, up) + up_bias : 0.0f;
      if (out_) store_float(out_, out_row * columns_ + gate_column, gate_sum);
      if (out_ && gated_) store_float(out_, out_row * columns_ + up_column, up_sum);
      if (hidden_)
        store_float(hidden_, out_row * hidden_.stride[0] + tile.strip * units + unit, activate_(gate_sum, up_sum));
    }
  }

 private:
  MOE_INLINE float bias_at(const Tile& tile, int32_t column) const {
    return bias_ && !tile.is_tail ? load_float(bias_, offset_of(bias_, tile.expert, column)) : 0.0f;
  }

  Tensor bias_ = {}, out_, hidden_ = {};
  Activations<Math> activate_;
  int32_t columns_;
  bool gated_ = false, split_ = false;
};

}  // namespace moe::gpu
