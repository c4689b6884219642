// The weight gradient. A block takes one tile of one expert's gradient, and that expert's rows are the depth.
//
// A small gradient over many rows, as a router's is, would occupy a few blocks for a long time. Its rows are cut into
// slices, whose fp32 results a second kernel adds in order.
#pragma once

#include "moe_hal/gpu/gemm/tile.h"
#include "moe_hal/gpu/groups.h"

namespace moe::gpu::tile {

template <class Engine>
struct WeightGrad {
  using Shared = tile::Shared<Engine>;
  Tensor grad, rows, out;  // `out` holds one whole result for each slice.
  Groups groups;
  uint32_t tiles_down, tiles_across, slices;

  template <class Block>
  MOE_DEVICE RowRange find_slice(const Block& block, uint32_t matrix) const {
    const RowRange run = groups.run(matrix % groups.experts);
    if (run.count < 0) block.reject();
    const int64_t count = greater(run.count, 0), slice = matrix / groups.experts;
    const int32_t start = static_cast<int32_t>(count * slice / slices);
    return {run.expert, count ? run.first + start : 0, static_cast<int32_t>(count * (slice + 1) / slices) - start};
  }

  // Columns `first` to `first + count` of a run of rows.
  MOE_DEVICE static auto operand(int thread, const Tensor& matrix, const RowRange& run, int32_t first, int count) {
    const auto column_at = [&](int line) { return line < count ? first + line : -1; };
    return typename Engine::Floats(thread, rows_from(matrix, run.first), {run.count, true}, column_at);
  }

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const uint32_t index = static_cast<uint32_t>(block.index()), matrix = index / tiles_across / tiles_down;
    const int32_t top = index / tiles_across % tiles_down * Engine::kRows, left = index % tiles_across * kColumns;
    const int height = static_cast<int>(lesser<int64_t>(grad.size[1] - top, Engine::kRows));
    const int width = static_cast<int>(lesser<int64_t>(rows.size[1] - left, kColumns));
    const RowRange run = find_slice(block, matrix);
    const auto drain = [&](int first, int count) {
      store_band(block, shared.band, count, out, rows.size[1], matrix * grad.size[1] + top + first, left);
    };
    multiply(block, shared, operand(block.thread(), grad, run, top, height),
             operand(block.thread(), rows, run, left, width), height, run.count, drain);
  }
};

struct AddSlices {
  using Shared = NoShared;
  const float* parts;
  Tensor out;
  int64_t slices;

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared&) const {
    const int64_t at = block.index() * kThreads + block.thread();
    if (at >= out.count()) return;
    float sum = 0;
    for (int64_t slice = 0; slice < slices; slice++) sum += parts[slice * out.count() + at];
    store_float(out, at, sum);
  }
};

template <class Engine, class Device>
void weight_grad_in_tiles(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  constexpr int64_t kFewestSliceRows = 256;
  const int64_t experts = args.out.size[0];
  const uint32_t down = static_cast<uint32_t>(ceil_div(args.out.size[1], Engine::kRows));
  const uint32_t across = static_cast<uint32_t>(ceil_div(args.out.size[2], kColumns));
  const int64_t tiles = experts * down * across;
  const int64_t slices =
      greater<int64_t>(1, lesser(4 * kFewBlocks / tiles, args.rows.size[0] / experts / kFewestSliceRows));
  const Tensor parts =
      slices == 1 ? args.out : Tensor{scratch.take<float>(slices * args.out.count()), DType::kFloat32, {}, {}};
  if (scratch.falls_short()) return;

  const Groups groups(args.offsets, args.rows.size[0]);
  device.run(slices * tiles,
             WeightGrad<Engine>{args.grad, args.rows, parts, groups, down, across, static_cast<uint32_t>(slices)});
  if (slices > 1) device.run(ceil_div(args.out.count(), kThreads), AddSlices{parts.as<float>(), args.out, slices});
}

}  // namespace moe::gpu::tile
