// The GEMM for prefill and training, and for any shape, stride or scale grid. A block takes one tile of one expert.

#include "gemm/frame.h"
#include "gemm/tile.h"

namespace moe::metax {
namespace {

class InputOperand {
 public:
  const tile::Place place;

  MOE_DEVICE InputOperand(int thread, const Frame& frame, const RowRange& rows, DType dtype)
      : place(thread, false),
        input_(frame.input()),
        dtype_(dtype),
        row_(place.line < rows.count ? frame.input_row(rows.first + place.line) : -1) {}

  MOE_DEVICE void fetch(int32_t level) { run_.fetch(input_, dtype_, row_, level + place.level, row_ >= 0); }
  MOE_DEVICE void decode(float* values) const { run_.decode(dtype_, values); }

 private:
  const Tensor& input_;
  DType dtype_;
  int32_t row_;
  tile::FloatRun run_;
};

// Along the depth, a thread keeps one row of the weight and moves through it. Across, it keeps its columns.
template <class Number>
class WeightOperand {
 public:
  using Reader = WeightReader<Number>;
  const tile::Place place;

  MOE_DEVICE WeightOperand(int thread, const Frame& frame, const Frame::Part& part, const Reader& reader, bool across)
      : place(thread, across),
        frame_(frame),
        reader_(reader),
        expert_(part.is_tail ? 0 : part.rows.expert),
        line_(frame.column(part, place.line)),
        row_(reader.row(expert_, across ? 0 : lesser(line_, frame.width() - 1))) {}

  MOE_DEVICE void fetch(int32_t level) {
    column_ = level += place.level;
    if (place.across) {
      row_ = reader_.row(expert_, lesser(level, frame_.depth() - 1));
      column_ = level < frame_.depth() ? line_ : frame_.width() + tile::kRun;
    }
    run_ = reader_.template fetch<tile::kRun>(row_, column_);
  }
  MOE_DEVICE void decode(float* values) const { reader_.decode(run_, row_, column_, values); }

 private:
  const Frame& frame_;
  const Reader& reader_;
  int32_t expert_, line_, column_ = 0;
  typename Reader::Row row_;
  typename Reader::template Run<tile::kRun> run_ = {};
};

template <class Number>
struct TiledGemm {
  using Shared = tile::Shared;
  Frame frame;
  WeightReader<Number> reader;
  bool untransposed;

  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const Frame::Part part = frame.find_part(block);
    if (part.rows.count == 0) return;
    // The tail's entries in the order name no token.
    const RowRange read = part.is_tail ? RowRange{} : part.rows;
    const InputOperand input(block.thread(), frame, read, input_dtype<Number>(frame));
    const WeightOperand<Number> weight(block.thread(), frame, part, reader, untransposed);
    const int32_t depth = part.is_tail ? 0 : frame.depth();
    tile::multiply(block, shared, input, weight, part.rows.count, depth, [&](int first, int count) {
      frame.write(block, part, first, count, [&](int row, int line) { return shared.rows[row][line]; });
    });
  }
};

}  // namespace

int64_t count_full_tiles(const Product& product) {
  return ceil_div(product.height(), tile::kSide) * ceil_div(product.width(), tile::kSide);
}

void multiply_in_tiles(const Product& product, Device& device) {
  const Frame frame(product, tile::kSide, tile::kSide);
  with_weight_type(product.weight, [&](auto number) {
    using Number = decltype(number);
    device.run(frame.blocks(), TiledGemm<Number>{frame, WeightReader<Number>(product.weight), product.untransposed});
  });
}

}  // namespace moe::metax
