// The GEMM for prefill and training, and for any shape, stride or scale grid. A block takes one tile of one expert.

#include "gemm/gemm.h"
#include "gemm/tile.h"
#include "moe_hal/gpu/frame.h"

namespace moe::metax {
namespace {

class InputOperand {
 public:
  const tile::Place place;

  // The tail's entries in the order name no token.
  MOE_DEVICE InputOperand(int thread, const Frame<Math>& frame, const Tile& part, DType dtype)
      : place(thread, false),
        input_(frame.rows),
        dtype_(dtype),
        row_(place.line < part.height && !part.is_tail ? frame.sources[part.first + place.line] : -1) {}

  MOE_DEVICE void fetch(int32_t level) { run_ = tile::fetch_run(input_, dtype_, row_, level + place.level, row_ >= 0); }
  MOE_DEVICE void decode(float* values) const { run_.decode(dtype_, values); }

 private:
  const Tensor& input_;
  DType dtype_;
  int32_t row_;
  FloatRun<tile::kRun> run_ = {};
};

// Along the depth, a thread keeps one row of the weight and moves through it. Across, it keeps its columns.
template <class Number>
class WeightOperand {
 public:
  using Reader = WeightReader<Number>;
  const tile::Place place;

  MOE_DEVICE WeightOperand(int thread, const Frame<Math>& frame, const Tile& part, const Reader& reader, bool across)
      : place(thread, across),
        reader_(reader),
        expert_(part.is_tail ? 0 : part.expert),
        depth_(part.depth_end),
        line_(frame.epilogue.column(tile::kSide, part.strip, place.line)),
        row_(reader.row(expert_, across ? 0 : greater(line_, 0))) {}

  MOE_DEVICE void fetch(int32_t level) {
    column_ = level += place.level;
    if (place.across) {
      row_ = reader_.row(expert_, lesser(level, depth_ - 1));
      column_ = level < depth_ && line_ >= 0 ? line_ : static_cast<int32_t>(reader_.weight().columns());
    }
    run_ = reader_.template fetch<tile::kRun>(row_, column_);
  }
  MOE_DEVICE void decode(float* values) const { reader_.decode(run_, row_, column_, values); }

 private:
  const Reader& reader_;
  int32_t expert_, depth_, line_, column_ = 0;
  typename Reader::Row row_;
  typename Reader::template Run<tile::kRun> run_ = {};
};

template <class Number>
struct TiledGemm {
  using Shared = tile::Shared;
  Frame<Math> frame;
  WeightReader<Number> reader;
  bool untransposed;

  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const Tile part = frame.schedule.tile(block);
    if (part.height == 0) return;
    const InputOperand input(block.thread(), frame, part, input_dtype<Number>(frame.rows));
    const WeightOperand<Number> weight(block.thread(), frame, part, reader, untransposed);
    tile::multiply(block, shared, input, weight, part.height, part.depth_end, [&](int first, int count) {
      Tile band = part;
      band.out_row += first;
      band.height = count;
      frame.epilogue.finish(block, tile::kSide, band, [&](int row, int line) { return shared.rows[row][line]; });
    });
  }
};

}  // namespace

int64_t count_full_tiles(const Product& product) {
  return ceil_div(product.height(), tile::kSide) * ceil_div(product.width(), tile::kSide);
}

void multiply_in_tiles(const Product& product, Device& device) {
  const Frame<Math> frame(product, tile::kSide, tile::kSide);
  with_weight_type(product.weight, [&](auto number) {
    using Number = decltype(number);
    const WeightReader<Number> reader(product.weight);
    device.run(frame.schedule.blocks(), TiledGemm<Number>{frame, reader, product.untransposed});
  });
}

}  // namespace moe::metax
