// Columns are taken a tile at a time, through the whole depth, while the next tile's weights are prefetched.

#include "gemm/integer/product.h"

#include "gemm/integer/in_floats.h"
#include "gemm/integer/microkernels.h"

namespace moe::cpu {
namespace {

struct IntegerWorkspace {
  Words panel[kPanelSpans * ForManyRows<BytePlanes<2>>::kOperands * kTileVectors];
  GroupScales groups;
  alignas(kCacheLine) int32_t wide_counts[kMostBlockRows];

  // kTileVectors for each row. The rounded rows follow.
  Totals* totals() { return reinterpret_cast<Totals*>(this + 1); }
};

template <class Encoding>
RoundedRows rounded_rows(const IntegerProduct& product, const Matrix& matrix) {
  auto& space = *reinterpret_cast<IntegerWorkspace*>(product.workspace);
  return {reinterpret_cast<uint32_t*>(space.totals() + product.count * kTileVectors), space.wide_counts, product.count,
          Encoding::Inputs::kRowWords, ceil_div(matrix.columns, kSpanDepth)};
}

// Makes one vector of columns again in floats, wherever the slack is negative. Rows' totals are kTileVectors apart.
void redo_unproved(const Matrix& matrix, Range columns, const Line* inputs, int rows, const Totals* totals,
                   GroupScales& groups, Sums sums) {
  Ints doubted = lane_numbers() < static_cast<int>(columns.size());
  const auto value = [&](int row) { return totals[row * kTileVectors].value; };
  const auto unproved = [&](int row) {
    return doubted & ~(totals[row * kTileVectors].slack >= 0) & (value(row) == value(row));
  };
  // A pruned or padded weight row has no slack, and yet its zeros are exact.
  Ints suspected = {}, nonzero = {};
  for (int row = 0; row < rows; row++) suspected |= unproved(row), nonzero |= (value(row) > 0) | (value(row) < 0);
  if (any_lane(suspected & ~nonzero)) doubted &= ~find_zero_rows(matrix, columns, groups);

  constexpr int kMostRows = 32;
  for (int row = 0; row < rows;) {
    int numbers[kMostRows], count = 0;
    Line lines[kMostRows];
    for (; row < rows && count < kMostRows; row++) {
      if (any_lane(unproved(row))) numbers[count] = row, lines[count++] = inputs[row];
    }
    if (count == 0) return;
    Floats exact[kMostRows];
    multiply_in_floats(matrix, columns, lines, count, groups, exact);
    for (int i = 0; i < count; i++) store(sums.row(numbers[i]), unproved(numbers[i]) ? exact[i] : value(numbers[i]));
  }
}

// One call of IntegerProduct::multiply.
template <class Encoding>
class IntegerGemm {
 public:
  IntegerGemm(const IntegerProduct& product, const Matrix& matrix)
      : space_(*reinterpret_cast<IntegerWorkspace*>(product.workspace)),
        inputs_(product.inputs),
        matrix_(matrix),
        rows_(rounded_rows<Encoding>(product, matrix)),
        group_shift_(group_shift(matrix)),
        groups_(ceil_div(matrix.columns, matrix.block_columns)) {
    with_code_bytes(matrix.format, [&](auto codes) {
      using Codes = decltype(codes);
      prepare_ = prepare_panel<Encoding, Codes>;
      if constexpr (std::is_same_v<Codes, Int4Bytes>) {
        if (matrix.zeros.data) return choose_kernels<Codes, true>();
      }
      choose_kernels<Codes, false>();
    });
  }

  void run(const Strip& strip, const Strip* next, Sums sums) {
    for (int64_t column = strip.columns.begin; column < strip.columns.end; column += kTileColumns) {
      const Range tile{column, std::min(column + kTileColumns, strip.columns.end)};
      if (tile.end == strip.columns.end && next) {
        multiply_tile(tile, next->matrix, next->columns.begin);
      } else {
        multiply_tile(tile, matrix_, tile.end);
      }
      finish_tile(tile, {sums.data + (column - strip.columns.begin), sums.stride});
    }
  }

 private:
  using Planes = BytePlanes<Encoding::kBits / 8, Encoding::kSpans>;
  static constexpr bool kStreams = std::is_same_v<Encoding, Planes>;
  static constexpr int kMostStreamed = most_streamed_rows(Encoding::kBits);
  // Rows that would be streamed need a panel only for a ragged or gapped tile.
  static constexpr int kPanelRows = std::is_same_v<Encoding, ForManyRows<Planes>> ? Encoding::kRows : 1;

  template <class Codes, bool kZeros>
  void choose_kernels() {
    unrolled<kPanelRows>([&](auto index) { multiply_[index] = multiply_panel<Encoding, kZeros, index + 1>; });
    const bool gapless =
        matrix_.columns % (Encoding::kSpans * kSpanDepth) == 0 && matrix_.data.row_stride == matrix_.columns / 2;
    if constexpr (kStreams) {
      unrolled<kMostStreamed>([&](auto index) {
        if (gapless && rows_.rows == index + 1) stream_ = stream_tile<Encoding, Codes, kZeros, index + 1>;
      });
    }
  }

  void multiply_tile(Range tile, const Matrix& next, int64_t next_column) {
    const bool streams = stream_ && tile.size() == kTileColumns;
    StreamPrefetcher ahead{};
    Prefetcher prefetcher;
    if (streams) {
      ahead = stream_prefetch(next, next_column);
    } else {
      queue_tile(next, next_column, prefetcher);
    }
    std::fill_n(space_.totals(), rows_.rows * kTileVectors, Totals{});
    for (int64_t first = 0; first < groups_; first += kBatchGroups) {
      const Range batch{first, std::min(first + kBatchGroups, groups_)};
      space_.groups.gather(matrix_, tile, batch, kTileVectors, 1);
      const SpanRun run{rows_,
                        space_.groups,
                        group_shift_,
                        {first << group_shift_, std::min(batch.end << group_shift_, rows_.spans)}};
      if (streams) {
        stream_(run, matrix_.data.at(tile.begin, 0), matrix_.data.row_stride, space_.totals(), ahead);
      } else {
        multiply_panels(tile, run, prefetcher);
      }
      add_wide_spans(tile, run);
    }
  }

  StreamPrefetcher stream_prefetch(const Matrix& next, int64_t column) const {
    const auto step = [&](const Grid& grid) {
      return grid.has_contiguous_rows() ? ceil_div(kLanes * grid.row_stride, rows_.spans) : 0;
    };
    return {next.data.at(column, 0), next.scale.at(column, 0), next.zeros.at(column, 0), step(next.scale),
            step(next.zeros)};
  }

  void queue_tile(const Matrix& next, int64_t column, Prefetcher& prefetcher) const {
    const int64_t count = std::min<int64_t>(kTileColumns, next.rows - column);
    if (count <= 0 || !next.data.has_contiguous_rows()) return;
    for (const Grid* grid : {&next.scale, &next.zeros}) {
      if (!grid->data || !grid->has_contiguous_rows()) continue;
      prefetcher.add(grid->at(column, 0), groups_ * grid->column_stride, count, grid->row_stride);
    }
    prefetcher.add(next.data.at(column, 0), next.columns / 2, count, next.data.row_stride);
    prefetcher.pace(rows_.spans * kTileVectors + ceil_div(rows_.spans, kPanelSpans) * ceil_div(rows_.rows, kPanelRows));
  }

  void multiply_panels(Range tile, const SpanRun& batch, Prefetcher& prefetcher) {
    for (int64_t first = batch.spans.begin; first < batch.spans.end; first += kPanelSpans) {
      const SpanRun run{rows_, space_.groups, group_shift_, {first, std::min(first + kPanelSpans, batch.spans.end)}};
      prepare_(matrix_, tile.begin, run.spans, space_.panel, prefetcher);
      for (int row = 0, count; row < rows_.rows; row += count) {
        // The last two tiles share their rows, since a low tile loads more for each product.
        const int left = rows_.rows - row;
        count = left <= kPanelRows ? left : std::min((left + 1) / 2, kPanelRows);
        prefetcher.tick();
        multiply_[count - 1](run, space_.panel, row, space_.totals());
      }
    }
  }

  void add_wide_spans(Range tile, const SpanRun& run) {
    for (int row = 0; row < rows_.rows; row++) {
      for (int index = 0; index < rows_.wide_counts[row]; index++) {
        const int64_t span = *rows_.at(row, index, kWide);
        if (span < run.spans.begin || span >= run.spans.end) continue;
        add_span_in_floats(matrix_, tile.begin, static_cast<int>(ceil_div(tile.size(), kLanes)), span, inputs_[row],
                           space_.groups, run.group_of(span), space_.totals() + row * kTileVectors);
      }
    }
  }

  void finish_tile(Range tile, Sums sums) {
    Ints unproved = {};
    for (int row = 0; row < rows_.rows; row++) {
      const Totals* const totals = space_.totals() + row * kTileVectors;
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        store(sums.row(row) + v * kLanes, totals[v].value);
        unproved |= ~(totals[v].slack >= 0);
      }
    }
    if (Encoding::kBits == 8 || !any_lane(unproved)) return;
    for (int64_t first = 0; first < tile.size(); first += kLanes) {
      const Range columns{tile.begin + first, std::min(tile.begin + first + kLanes, tile.end)};
      redo_unproved(matrix_, columns, inputs_, rows_.rows, space_.totals() + first / kLanes, space_.groups,
                    {sums.data + first, sums.stride});
    }
  }

  IntegerWorkspace& space_;
  const Line* const inputs_;
  const Matrix& matrix_;
  const RoundedRows rows_;
  const int group_shift_;
  const int64_t groups_;
  void (*stream_)(SpanRun, const char*, int64_t, Totals*, StreamPrefetcher&) = nullptr;
  void (*prepare_)(const Matrix&, int64_t, Range, Words*, Prefetcher&);
  void (*multiply_[kPanelRows])(SpanRun, const Words*, int, Totals*);
};

}  // namespace

int64_t IntegerProduct::workspace_size(int64_t rows, int64_t depth) {
  const int64_t bytes = sizeof(IntegerWorkspace) + rows * kTileVectors * sizeof(Totals);
  return bytes / kVectorBytes + RoundedRows::most_words(rows, depth) / kLanes;
}

bool IntegerProduct::pack(const Matrix& matrix) const {
  bool tiny = false;
  with_encoding(bits, count, matrix, [&](auto encoding) {
    using Encoding = decltype(encoding);
    const RoundedRows rounded = rounded_rows<Encoding>(*this, matrix);
    for (int row = 0; row < count; row++) {
      tiny |= round_row<Encoding>(rounded, row, inputs[row], inputs[std::min(row + 1, count - 1)], matrix);
    }
  });
  return tiny;
}

void IntegerProduct::multiply(const Strip& strip, const Strip* next, Sums sums) const {
  with_encoding(bits, count, strip.matrix,
                [&](auto encoding) { IntegerGemm<decltype(encoding)>(*this, strip.matrix).run(strip, next, sums); });
}

}  // namespace moe::cpu
