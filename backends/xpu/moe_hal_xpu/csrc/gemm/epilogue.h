// What every GEMM kernel does with its fp32 sums: add the bias, apply the activation, round and store.
//
// A work-group computes a strip of `kWidth` places. With a gate, a strip holds both projections of each of its hidden
// units, so the pre-activation need not travel through memory.
#pragma once

#include "gemm/schedule.h"
#include "moe_hal/activations.h"

namespace moe::xpu {

class Epilogue {
 public:
  // `out` gets the sums and `hidden` their activation. Either may be left out.
  Epilogue(int64_t columns, const Tensor& bias, const Tensor& out, const Tensor& hidden = {},
           const Activation& activation = {})
      : bias_(bias),
        out_(out),
        hidden_(hidden),
        activate_(activation),
        columns_(columns),
        gated_(hidden && activation.gated()),
        split_(gated_ && !activation.interleaved) {}

  int64_t strips(int width) const { return ceil_div(columns_, width); }
  // Whether a strip's places, taken `count` at a time, are whole and aligned runs of columns.
  bool has_runs_of(int count) const { return columns_ % (split_ ? 2 * count : count) == 0; }

  // The column of the product at a strip's place, or -1 past the last.
  template <int kWidth>
  MOE_INLINE int32_t column(int32_t strip, int place) const {
    const int width = split_ ? kWidth / 2 : kWidth, part = place >= width;
    const int32_t part_columns = split_ ? columns_ / 2 : columns_, within = strip * width + place - part * width;
    return within < part_columns ? part * part_columns + within : -1;
  }

  // `sum_at(row, place)` reads local memory. Neighbouring work-items store neighbouring columns.
  template <int kWidth, class SumAt>
  MOE_INLINE void finish(const Block& block, const Tile& tile, SumAt sum_at) const {
    const int units = gated_ ? kWidth / 2 : kWidth, unit = block.thread() & (units - 1);
    const int gate = gated_ && !split_ ? 2 * unit : unit, up = split_ ? gate + units : gate + 1;
    const int32_t gate_column = column<kWidth>(tile.strip, gate), up_column = column<kWidth>(tile.strip, up);
    if (gate_column < 0) return;

    const float gate_bias = bias_at(tile, gate_column), up_bias = gated_ ? bias_at(tile, up_column) : 0.0f;
    for (int row = block.thread() / units; row < tile.height; row += kThreads / units) {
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

  Tensor bias_, out_, hidden_;
  Activations<Math> activate_;
  int32_t columns_;
  bool gated_, split_;
};

}  // namespace moe::xpu
