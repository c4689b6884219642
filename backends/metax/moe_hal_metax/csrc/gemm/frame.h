// What the tiled and the streaming GEMM have in common: which part of the product a block owns, and how it is written.
//
// A block owns a few rows of one expert, and `lines` columns. Lines go in pairs, so that a gate and its up meet in one
// thread: neighbours, or if the gates all come first, one line from each half of the block's.
#pragma once

#include "gemm/gemm.h"
#include "moe_hal/activations.h"
#include "moe_hal/gpu/groups.h"
#include "moe_hal/gpu/weights.h"

namespace moe::metax {

class Frame {
 public:
  struct Part {
    RowRange rows;  // The count is 0 for a block with nothing to do.
    int32_t span;   // Which `lines` columns.
    bool is_tail;   // Rows after the last run, which have no weight.
  };

  Frame(const Product& product, int height, int lines)
      : input_(product.rows),
        bias_(product.bias),
        out_(product.out),
        hidden_(product.hidden),
        order_(product.order.as<int32_t>()),
        top_k_(product.top_k),
        tiles_(Groups(product.offsets, product.height()), height),
        tile_count_(static_cast<uint32_t>(tiles_.count())),
        activation_(product.activation),
        width_(static_cast<int32_t>(product.width())),
        depth_(static_cast<int32_t>(product.depth())),
        lines_(lines),
        gated_(product.hidden && product.activation.gated()),
        halved_(gated_ && !product.activation.interleaved),
        zero_tail_(product.zero_tail) {}

  int64_t blocks() const { return tiles_.count() * ceil_div(width_, lines_); }

  MOE_DEVICE const Tensor& input() const { return input_; }
  MOE_DEVICE int32_t width() const { return width_; }
  MOE_DEVICE int32_t depth() const { return depth_; }
  MOE_DEVICE int lines() const { return lines_; }

  // Neighbouring blocks take the same columns, so those of one expert find its weights in the cache.
  MOE_DEVICE Part find_part(const Block& block) const {
    tiles_.groups().check(block);
    const uint32_t index = static_cast<uint32_t>(block.index());
    RowRange rows = tiles_[index % tile_count_];
    const bool is_tail = rows.expert == tiles_.groups().experts;
    if (is_tail && !zero_tail_) rows.count = 0;
    return {rows, static_cast<int32_t>(index / tile_count_), is_tail};
  }

  MOE_DEVICE int32_t input_row(int32_t row) const { return order_ ? order_[row] / top_k_ : row; }

  // In the last span it may be past the width, or an up where a gate belongs. `write` drops such lines.
  MOE_DEVICE int32_t column(const Part& part, int line) const {
    if (!halved_) return part.span * lines_ + line;
    const int half = lines_ / 2;
    return part.span * half + (line < half ? line : line - half + width_ / 2);
  }

  // Writes `count` of the part's rows, from its `first`. `sum(row, line)` counts rows from there too.
  template <class Sum>
  MOE_DEVICE void write(const Block& block, const Part& part, int first, int count, Sum sum) const {
    const int pairs = lines_ / 2, pair = block.thread() % pairs;
    const int left_line = halved_ ? pair : 2 * pair, right_line = left_line + (halved_ ? pairs : 1);
    const int32_t left = column(part, left_line), right = column(part, right_line);
    if (left >= (halved_ ? width_ / 2 : width_)) return;
    const bool has_right = right < width_;
    const float left_bias = bias(part, left), right_bias = has_right ? bias(part, right) : 0.0f;

    for (int i = block.thread() / pairs; i < count; i += kThreads / pairs) {
      const int64_t row = part.rows.first + first + i;
      const float a = sum(i, left_line) + left_bias, b = sum(i, right_line) + right_bias;
      if (out_) store_float(out_, row * width_ + left, a);
      if (out_ && has_right) store_float(out_, row * width_ + right, b);
      if (!hidden_) continue;
      const int64_t unit = row * hidden_.size[1] + (gated_ && !halved_ ? left / 2 : left);
      store_float(hidden_, unit, activation_(a, b));
      if (!gated_ && has_right) store_float(hidden_, unit + 1, activation_(b, b));
    }
  }

 private:
  MOE_DEVICE float bias(const Part& part, int32_t column) const {
    return bias_ && !part.is_tail ? load_float(bias_, offset_of(bias_, part.rows.expert, column)) : 0.0f;
  }

  Tensor input_, bias_, out_, hidden_;
  const int32_t* order_;
  Divisor top_k_;
  RowTiles tiles_;
  uint32_t tile_count_;
  Activations<Device::Math> activation_;
  int32_t width_, depth_;
  int lines_;
  bool gated_, halved_, zero_tail_;
};

// The rows' type. Beside a dense weight the compiler knows it. Beside codes it is a branch that all threads take alike,
// which costs little and spares two thirds of the kernels.
template <class Number>
MOE_DEVICE DType input_dtype(const Frame& frame) {
  if (std::is_same_v<Number, Float32>) return DType::kFloat32;
  if (std::is_same_v<Number, Bfloat16>) return DType::kBfloat16;
  return std::is_same_v<Number, Float16> ? DType::kFloat16 : frame.input().dtype;
}

}  // namespace moe::metax
