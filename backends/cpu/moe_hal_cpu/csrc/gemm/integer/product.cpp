// Columns are taken a tile at a time, through the whole depth, while the next tile's weights are prefetched.

#include "gemm/integer/product.h"

#include "gemm/integer/in_floats.h"
#include "gemm/integer/microkernels.h"

namespace moe::cpu {
namespace {

struct IntegerWorkspace {
  Words panel[kPanelSpans * kMostOperands * kTileVectors];
  GroupScales groups;
  alignas(kCacheLine) int32_t wide_counts[kMostBlockRows];

  // kTileVectors for each row. The rounded rows follow.
  Totals* totals() { return reinterpret_cast<Totals*>(this + 1); }
};

// The microkernels for one product.
struct Kernels {
  static constexpr int kMostPanelRows = 6;

  int row_words, panel_rows;
  void (*stream)(SpanRun, const char*, int64_t, Totals*, StreamPrefetcher&) = nullptr;  // For whole tiles, if any.
  void (*prepare)(const Matrix&, int64_t, Range, Words*, Prefetcher&);
  void (*multiply[kMostPanelRows])(SpanRun, const Words*, int, Totals*);

  Kernels(const IntegerProduct& product, const Matrix& matrix) {
    with_encodings(product.bits, matrix, [&](auto codes, auto encodings) {
      using Codes = decltype(codes);
      if constexpr (std::is_same_v<Codes, Int4Bytes>) {
        if (matrix.zeros.data) return choose<Codes, decltype(encodings), true>(product.count, matrix);
      }
      choose<Codes, decltype(encodings), false>(product.count, matrix);
    });
  }

 private:
  template <class Codes, class Both, bool kZeros>
  void choose(int rows, const Matrix& matrix) {
    using Few = typename Both::Few;
    using Many = typename Both::Many;
    if (rows > Few::kStreamedRows) return use_panels<Many, Codes, kZeros, Many::kRows>();
    // Rows that would be streamed need a panel only for a ragged or gapped tile.
    use_panels<Few, Codes, kZeros, std::is_same_v<Few, Many> ? Few::kRows : 1>();
    if (matrix.columns % (Few::kSpans * kSpanDepth) || matrix.data.row_stride != matrix.bytes_for(matrix.columns))
      return;
    unrolled<Few::kStreamedRows>([&](auto index) {
      if (rows == index + 1) stream = stream_tile<Few, Codes, kZeros, index + 1>;
    });
  }

  template <class Encoding, class Codes, bool kZeros, int kRows>
  void use_panels() {
    static_assert(kRows <= kMostPanelRows && Encoding::kOperands <= kMostOperands);
    row_words = Encoding::Inputs::kRowWords, panel_rows = kRows;
    prepare = prepare_panel<Encoding, Codes>;
    unrolled<kRows>([&](auto index) { multiply[index] = multiply_panel<Encoding, kZeros, index + 1>; });
  }
};

RoundedRows rounded_rows(const IntegerProduct& product, const Matrix& matrix, const Kernels& kernels) {
  auto& space = *reinterpret_cast<IntegerWorkspace*>(product.workspace);
  return {reinterpret_cast<uint32_t*>(space.totals() + product.count * kTileVectors), space.wide_counts, product.count,
          kernels.row_words, ceil_div(matrix.columns, kSpanDepth)};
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
    Totals exact[kMostRows];
    multiply_in_floats(matrix, columns, lines, count, groups, exact);
    for (int i = 0; i < count; i++)
      store(sums.row(numbers[i]), unproved(numbers[i]) ? exact[i].value : value(numbers[i]));
  }
}

// One call of IntegerProduct::multiply.
class IntegerGemm {
 public:
  IntegerGemm(const IntegerProduct& product, const Matrix& matrix)
      : space_(*reinterpret_cast<IntegerWorkspace*>(product.workspace)),
        inputs_(product.inputs),
        matrix_(matrix),
        bits_(product.bits),
        kernels_(product, matrix),
        rows_(rounded_rows(product, matrix, kernels_)),
        span_groups_(matrix),
        groups_(ceil_div(matrix.columns, matrix.block_columns)) {}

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
  void multiply_tile(Range tile, const Matrix& next, int64_t next_column) {
    const bool streams = kernels_.stream && tile.size() == kTileColumns;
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
      gather_for_spans(matrix_, tile, batch, kTileVectors, space_.groups);
      const Range spans = span_groups_.spans_of(batch);
      const SpanRun run{rows_, space_.groups, span_groups_, {spans.begin, std::min(spans.end, rows_.spans)}};
      if (streams) {
        kernels_.stream(run, matrix_.data.at(tile.begin, 0), matrix_.data.row_stride, space_.totals(), ahead);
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
    prefetcher.add(next.data.at(column, 0), next.bytes_for(next.columns), count, next.data.row_stride);
    prefetcher.pace(rows_.spans * kTileVectors +
                    ceil_div(rows_.spans, kPanelSpans) * ceil_div(rows_.rows, kernels_.panel_rows));
  }

  void multiply_panels(Range tile, const SpanRun& batch, Prefetcher& prefetcher) {
    for (int64_t first = batch.spans.begin; first < batch.spans.end; first += kPanelSpans) {
      const SpanRun run{rows_, space_.groups, span_groups_, {first, std::min(first + kPanelSpans, batch.spans.end)}};
      kernels_.prepare(matrix_, tile.begin, run.spans, space_.panel, prefetcher);
      for (int row = 0, count; row < rows_.rows; row += count) {
        // The last two tiles share their rows, since a low tile loads more for each product.
        const int left = rows_.rows - row;
        count = left <= kernels_.panel_rows ? left : std::min((left + 1) / 2, kernels_.panel_rows);
        prefetcher.tick();
        kernels_.multiply[count - 1](run, space_.panel, row, space_.totals());
      }
    }
  }

  void add_wide_spans(Range tile, const SpanRun& run) {
    for (int row = 0; row < rows_.rows; row++) {
      for (int index = 0; index < rows_.wide_counts[row]; index++) {
        const int64_t span = *rows_.at(row, index, kWide);
        if (span < run.spans.begin || span >= run.spans.end) continue;
        add_span_in_floats(matrix_, tile.begin, static_cast<int>(ceil_div(tile.size(), kLanes)), span, inputs_[row],
                           space_.groups, {run.group_of(span), run.group_of(span, 1)},
                           space_.totals() + row * kTileVectors);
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
    if (bits_ == 8 || !any_lane(unproved)) return;
    for (int64_t first = 0; first < tile.size(); first += kLanes) {
      const Range columns{tile.begin + first, std::min(tile.begin + first + kLanes, tile.end)};
      redo_unproved(matrix_, columns, inputs_, rows_.rows, space_.totals() + first / kLanes, space_.groups,
                    {sums.data + first, sums.stride});
    }
  }

  IntegerWorkspace& space_;
  const Line* const inputs_;
  const Matrix& matrix_;
  const int bits_;
  const Kernels kernels_;
  const RoundedRows rows_;
  const SpanGroups span_groups_;
  const int64_t groups_;
};

}  // namespace

int64_t IntegerProduct::workspace_size(int64_t rows, int64_t depth) {
  const int64_t bytes = sizeof(IntegerWorkspace) + rows * kTileVectors * sizeof(Totals);
  return bytes / kVectorBytes + RoundedRows::most_words(rows, depth) / kLanes;
}

bool IntegerProduct::pack(const Matrix& matrix) const {
  return round_rows(rounded_rows(*this, matrix, Kernels(*this, matrix)), inputs, bits, matrix);
}

void IntegerProduct::multiply(const Strip& strip, const Strip* next, Sums sums) const {
  IntegerGemm(*this, strip.matrix).run(strip, next, sums);
}

}  // namespace moe::cpu
