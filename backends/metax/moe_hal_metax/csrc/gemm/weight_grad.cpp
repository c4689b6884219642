// The weight gradient. A block takes one tile of one expert's gradient, and that expert's rows are the depth.
//
// A small gradient over many rows, as a router's is, would occupy a few blocks for a long time. Its rows are cut into
// slices, whose fp32 results a second kernel adds in order.

#include "gemm/gemm.h"
#include "gemm/tile.h"
#include "moe_hal/gpu/run_sums.h"

namespace moe::metax {
namespace {

constexpr int64_t kFewestSliceRows = 256;

class RunOperand {
 public:
  const tile::Place place;

  MOE_DEVICE RunOperand(int thread, const Tensor& matrix, const RowRange& run, int32_t first_column)
      : place(thread, true), matrix_(matrix), run_(run), column_(first_column + place.line) {}

  MOE_DEVICE void fetch(int32_t level) {
    level += place.level;
    bits_ = tile::fetch_run(matrix_, matrix_.dtype, int64_t{run_.first} + level, column_, level < run_.count);
  }
  MOE_DEVICE void decode(float* values) const { bits_.decode(matrix_.dtype, values); }

 private:
  const Tensor& matrix_;
  RowRange run_;
  int32_t column_;
  FloatRun<tile::kRun> bits_ = {};
};

struct WeightGrad {
  using Shared = tile::Shared;
  Tensor grad, rows, out;  // `out` holds one whole result for each slice.
  Groups groups;
  uint32_t tiles_down, tiles_across, slices;

  MOE_DEVICE RowRange find_slice(const Block& block, uint32_t matrix) const {
    const RowRange run = groups.run(matrix % groups.experts);
    if (run.count < 0) block.reject();
    const int64_t count = greater(run.count, 0), slice = matrix / groups.experts;
    const int32_t start = static_cast<int32_t>(count * slice / slices);
    return {run.expert, run.first + start, static_cast<int32_t>(count * (slice + 1) / slices) - start};
  }

  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const uint32_t index = static_cast<uint32_t>(block.index()), matrix = index / tiles_across / tiles_down;
    const int32_t top = index / tiles_across % tiles_down * tile::kSide, left = index % tiles_across * tile::kSide;
    const int64_t height = grad.size[1], width = rows.size[1];
    const RowRange run = find_slice(block, matrix);

    const auto drain = [&](int first, int count) {
      const int line = block.thread() % tile::kRunsAcross * tile::kRun;
      for (int row = block.thread() / tile::kRunsAcross; row < count; row += kThreads / tile::kRunsAcross) {
        const int64_t offset = (matrix * height + top + first + row) * width + left + line;
        store_floats<tile::kRun>(out, offset, &shared.rows[row][line], width - left - line);
      }
    };
    tile::multiply(block, shared, RunOperand(block.thread(), grad, run, top),
                   RunOperand(block.thread(), rows, run, left),
                   static_cast<int>(lesser<int64_t>(height - top, tile::kSide)), run.count, drain);
  }
};

struct AddSlices {
  using Shared = NoShared;
  const float* parts;
  Tensor out;
  int64_t slices;

  MOE_DEVICE void operator()(const Block& block, Shared&) const {
    const int64_t at = block.index() * kThreads + block.thread();
    if (at >= out.count()) return;
    float sum = 0;
    for (int64_t slice = 0; slice < slices; slice++) sum += parts[slice * out.count() + at];
    store_float(out, at, sum);
  }
};

}  // namespace

void grouped_weight_grad(const GroupedWeightGradArgs& args, Scratch& scratch, Device& device) {
  const int64_t experts = args.out.size[0], height = args.out.size[1], width = args.out.size[2];
  require_countable(height, width, greater(args.rows.size[0], experts), device);
  if (height == 1) return sum_runs(args, device);

  const uint32_t down = static_cast<uint32_t>(ceil_div(height, tile::kSide));
  const uint32_t across = static_cast<uint32_t>(ceil_div(width, tile::kSide));
  const int64_t tiles = experts * down * across;
  const int64_t slices =
      greater<int64_t>(1, lesser(4 * kFewBlocks / tiles, args.rows.size[0] / experts / kFewestSliceRows));
  const Tensor parts =
      slices == 1 ? args.out : Tensor{scratch.take<float>(slices * args.out.count()), DType::kFloat32, {}, {}};
  if (scratch.falls_short()) return;

  const Groups groups(args.offsets, args.rows.size[0]);
  device.run(slices * tiles,
             WeightGrad{args.grad, args.rows, parts, groups, down, across, static_cast<uint32_t>(slices)});
  if (slices > 1) device.run(ceil_div(args.out.count(), kThreads), AddSlices{parts.as<float>(), args.out, slices});
}

}  // namespace moe::metax
