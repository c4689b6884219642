// Sharing a grouped GEMM among threads.
//
// Each expert's rows are cut into *pieces*, and threads claim runs of a piece's column tiles. A thread works one
// strip behind what it has claimed, so that it always knows which weights to prefetch.
//
// A kernel describes itself as a `Problem`:
//   Matrix matrix(piece)                   its second factor
//   void stage(piece, product)             gives the product its input rows
//   int64_t twin_offset()                  if not 0, every strip comes with a twin this many columns on (gate and up)
//   void finish(piece, columns, sums, twin_sums)
#pragma once

#include <optional>

#include "gemm/product.h"

namespace moe::cpu {

struct Piece {
  int32_t expert, first_row, rows;
};

// The most rows in a piece: enough to repay laying out the panels, but with a bound on the staged bytes.
inline int64_t piece_limit(DType dtype, int64_t depth) {
  constexpr int64_t kMostRows = 192, kMostStagedBytes = 8 << 20;
  const int64_t fitting = kMostStagedBytes / (4 * padded_steps(dtype, depth)) / kTileRows * kTileRows;
  return std::clamp<int64_t>(fitting, kTileRows, kMostRows);
}

class Pieces {
 public:
  // Has room for `runs` runs with `rows` rows in all.
  Pieces(Scratch& scratch, int64_t runs, int64_t rows, int64_t limit)
      : limit_(limit), pieces_(scratch.take<Piece>(std::min(runs, rows) + rows / limit)) {}

  // Cuts a run into nearly equal pieces.
  void add(int64_t expert, Range rows) {
    if (rows.size() == 0) return;
    const int64_t size = round_up(ceil_div(rows.size(), ceil_div(rows.size(), limit_)), kTileRows);
    for (int64_t first = rows.begin; first < rows.end; first += size) {
      pieces_[count_++] = {static_cast<int32_t>(expert), static_cast<int32_t>(first),
                           static_cast<int32_t>(std::min(size, rows.end - first))};
    }
  }

  void assign(const int32_t* offsets, int64_t experts) {
    count_ = 0;
    for (int64_t e = 0; e < experts; e++) add(e, {e ? offsets[e - 1] : 0, offsets[e]});
  }

  const Piece* begin() const { return pieces_; }
  const Piece* end() const { return pieces_ + count_; }
  int64_t size() const { return count_; }

 private:
  int64_t limit_;
  Piece* pieces_;
  int64_t count_ = 0;
};

// Every thread's memory for products of up to `rows` rows of up to this depth.
class Workspaces {
 public:
  Workspaces(Scratch& scratch, int threads, DType dtype, int64_t rows, int64_t depth)
      : threads(threads),
        dtype(dtype),
        products(scratch, threads, Product::workspace_size(dtype, rows, depth)),
        sums(scratch, threads, 2 * std::min(rows * kWidestStrip, kMostSums) + rows * kLanes) {}

  static int64_t widest_strip(int64_t rows) {
    return std::min(kMostSums / rows / kTileColumns * kTileColumns, kWidestStrip);
  }

  const int threads;
  const DType dtype;
  const PerThread<Words> products;
  const PerThread<float> sums;

 private:
  static constexpr int64_t kWidestStrip = 4096, kMostSums = 192 * 256;
};

template <class Problem>
class Worker {
 public:
  Worker(const Problem& problem, const Workspaces& spaces, int member)
      : problem_(problem), product_(spaces.dtype, spaces.products[member]), sums_(spaces.sums[member]) {}

  void add(const Piece& piece, Range columns) {
    const Matrix matrix = problem_.matrix(piece);
    const int64_t widest =
        product_.prefers_wide_strips(matrix, piece.rows) ? Workspaces::widest_strip(piece.rows) : kTileColumns;
    for (int64_t column = columns.begin, width; column < columns.end; column += width) {
      // A ragged last tile is a strip of its own, so that the others can be streamed.
      const int64_t left = columns.end - column;
      width = left < kTileColumns ? left : std::min(left / kTileColumns * kTileColumns, widest);
      const Task task{piece, {matrix, {column, column + width}}};
      if (waiting_) run(*waiting_, &task.strip);
      waiting_ = task;
    }
  }

  void finish() {
    if (waiting_) run(*waiting_, nullptr);
    waiting_.reset();
  }

 private:
  struct Task {
    Piece piece;
    Strip strip;
  };

  void run(const Task& task, const Strip* next) {
    const Piece& piece = task.piece;
    if (piece.expert != staged_.expert || piece.first_row != staged_.first_row || piece.rows != staged_.rows) {
      product_.reset(piece.rows, task.strip.matrix.depth());
      problem_.stage(piece, product_);
      staged_ = piece;
    }
    const Range columns = task.strip.columns;
    const int64_t width = round_up(columns.size(), kTileColumns), offset = problem_.twin_offset();
    // The extra vector keeps rows of sums from falling into one cache set.
    const Sums sums{sums_, (offset ? 2 : 1) * width + kLanes}, twin_sums{sums_ + width, sums.stride};
    if (offset) {
      const Strip twin{task.strip.matrix, {columns.begin + offset, columns.end + offset}};
      product_.multiply(task.strip, &twin, sums);
      product_.multiply(twin, next, twin_sums);
    } else {
      product_.multiply(task.strip, next, sums);
    }
    problem_.finish(piece, columns, sums, twin_sums);
  }

  const Problem& problem_;
  Product product_;
  float* const sums_;
  std::optional<Task> waiting_;
  Piece staged_{-1, 0, 0};
};

// A claim counts tiles across a grid with `tiles` to a row. Calls body(row, columns) for each row that it meets.
template <class Body>
void for_rows_of_claim(Range claim, int64_t tiles, int64_t columns, Body body) {
  for (int64_t row = claim.begin / tiles; row * tiles < claim.end; row++) {
    const int64_t first = std::max<int64_t>(claim.begin - row * tiles, 0), end = claim.end - row * tiles;
    body(row, Range{first * kTileColumns, std::min(end * kTileColumns, columns)});
  }
}

// Multiplies every piece by all `columns` output columns.
template <class Problem>
void multiply_pieces(const Problem& problem, const Pieces& pieces, int64_t columns, const Workspaces& spaces) {
  const int64_t tiles = ceil_div(columns, kTileColumns);
  Claims claims(pieces.size() * tiles, spaces.threads, tiles);
  on_team(spaces.threads, [&](int member) {
    Worker<Problem> worker(problem, spaces, member);
    for (Range claim; claims.next(claim);) {
      for_rows_of_claim(claim, tiles, columns,
                        [&](int64_t piece, Range own) { worker.add(pieces.begin()[piece], own); });
    }
    worker.finish();
  });
}

// Adds an expert's bias, if there is one, for `columns` to every row of the sums.
inline void add_bias(const Tensor& bias, const Piece& piece, Range columns, Sums sums) {
  if (!bias) return;
  const Line line = Line::row_of(bias, piece.expert).from(columns.begin);
  for_vectors(columns.size(), [&](int64_t index, int count) {
    const Floats values = line.read(index, count);
    for (int row = 0; row < piece.rows; row++)
      store(sums.row(row) + index, load<Floats>(sums.row(row) + index) + values);
  });
}

// Rounds `count` sums into a contiguous line.
inline void write_sums(const float* sums, int64_t count, Line to) {
  with_float_dtype(to.dtype, [&](auto dtype) {
    for_vectors(count, [&](int64_t index, int lanes) __attribute__((always_inline)) {
      Line{to.data, dtype, 1}.write(index, lanes, load<Floats>(sums + index));
    });
  });
}

}  // namespace moe::cpu
