// The GEMM for prefill and training. A block takes one tile of one expert, on the units that `Engine` names.
//
// Neighbouring blocks take the same rows, so the blocks that run together read a few experts, and share them in cache.
#pragma once

#include "moe_hal/gpu/frame.h"
#include "moe_hal/gpu/gemm/tile.h"

namespace moe::gpu::tile {

struct DenseWeight {
  Tensor data;

  template <class Engine, class IndexAt>
  MOE_DEVICE auto operand(int thread, int32_t expert, Walk walk, IndexAt index_at) const {
    return typename Engine::Floats(thread, matrix_of(data, expert), walk, index_at);
  }
};

template <class Number>
struct CodedWeight {
  WeightReader<Number> reader;

  template <class Engine, class IndexAt>
  MOE_DEVICE auto operand(int thread, int32_t expert, Walk walk, IndexAt index_at) const {
    return typename Engine::template Codes<Number>(thread, reader, expert, walk, index_at);
  }
};

template <class Engine, class Weights, class Math>
struct TiledGemm {
  using Shared = tile::Shared<Engine>;
  Frame<Math, Neighbours::kShareRows> frame;
  Weights weights;
  Tensor plain_out;  // Given if the sums are only rounded and stored.
  bool untransposed;

  TiledGemm(const Product& product, const Weights& stack)
      : frame(product, Engine::kRows, kColumns),
        weights(stack),
        plain_out(product.bias || product.hidden ? Tensor{} : product.out),
        untransposed(product.untransposed) {}

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const Tile part = frame.schedule.tile(block);
    if (part.height == 0) return;
    // The tail has no expert, and its entries in the order name no token.
    const int32_t expert = part.is_tail ? 0 : part.expert, sourced = part.is_tail ? 0 : part.height;
    const auto row_at = [&](int line) { return line < sourced ? frame.sources[part.first + line] : -1; };
    const auto column_at = [&](int line) { return frame.epilogue.column(kColumns, part.strip, line); };
    const typename Engine::Floats input(block.thread(), rows_from(frame.rows, 0), {part.depth_end, false}, row_at);
    const auto weight =
        weights.template operand<Engine>(block.thread(), expert, {part.depth_end, untransposed}, column_at);
    multiply(block, shared, input, weight, part.height, part.depth_end,
             [&](int first, int count) { drain(block, shared.band, part, first, count); });
  }

  template <class Block>
  MOE_DEVICE void drain(const Block& block, const Band& band, Tile part, int first, int count) const {
    part.out_row += first;
    part.height = count;
    if (plain_out) {
      store_band(block, band, count, plain_out, plain_out.size[1], part.out_row, part.strip * kColumns);
    } else {
      frame.epilogue.finish(block, kColumns, part, [&](int row, int line) { return band[row][line]; });
    }
  }
};

// It gives false, with nothing queued, if the engine cannot follow the weight's scale grid.
template <class Engine, class Device>
bool multiply_in_tiles(const Product& product, Device& device) {
  const auto run = [&](const auto& weights) {
    const TiledGemm<Engine, std::decay_t<decltype(weights)>, typename Device::Math> kernel(product, weights);
    device.run(kernel.frame.schedule.blocks(), kernel);
    return true;
  };
  return with_weight_type(product.weight, [&](auto number) {
    using Number = decltype(number);
    if constexpr (WeightReader<Number>::kScaled) {
      const WeightReader<Number> reader(product.weight);
      return Engine::template Codes<Number>::can_read(reader) && run(CodedWeight<Number>{reader});
    } else {
      return run(DenseWeight{product.weight.data});
    }
  });
}

}  // namespace moe::gpu::tile
