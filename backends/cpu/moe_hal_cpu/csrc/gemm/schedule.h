// Sharing a grouped GEMM among threads.
//
// Each expert's rows are cut into row blocks, and threads claim runs of a row block's column tiles. A thread works one
// strip behind what it has claimed, so that it always knows which weights to prefetch.
//
// An operator describes itself as a `Problem`:
//   Matrix matrix(block)                   its weights
//   void pack_input(block, product)        gives the product its input rows
//   int64_t paired_offset()                if not 0, each strip is paired with the one this many columns on (gate, up)
//   void epilogue(block, columns, sums, paired_sums)
#pragma once

#include <optional>

#include "gemm/product.h"
#include "gemm/staging.h"

namespace moe::cpu {

struct RowBlock {
  int32_t expert, first_row, rows;
};

// The most rows in a row block of this depth. Deep rows come in smaller blocks, to bound the packed bytes.
inline int64_t row_block_limit(DType dtype, int64_t depth) {
  constexpr int64_t kMostPackedBytes = 8 << 20;
  const int64_t fitting = kMostPackedBytes / (4 * padded_steps(dtype, depth)) / kTileRows * kTileRows;
  return std::clamp<int64_t>(fitting, kTileRows, kMostBlockRows);
}

class RowBlocks {
 public:
  // Has room for `runs` runs with `rows` rows in all, of up to this depth.
  RowBlocks(Scratch& scratch, DType dtype, int64_t runs, int64_t rows, int64_t depth)
      : dtype_(dtype), blocks_(scratch.take<RowBlock>(std::min(runs, rows) + rows / row_block_limit(dtype, depth))) {}

  // Cuts a run into nearly equal blocks.
  void add(int64_t expert, Range rows, int64_t depth) {
    if (rows.size() == 0) return;
    const int64_t count = ceil_div(rows.size(), row_block_limit(dtype_, depth));
    const int64_t size = round_up(ceil_div(rows.size(), count), kTileRows);
    for (int64_t first = rows.begin; first < rows.end; first += size) {
      blocks_[count_++] = {static_cast<int32_t>(expert), static_cast<int32_t>(first),
                           static_cast<int32_t>(std::min(size, rows.end - first))};
    }
  }

  void assign(const int32_t* offsets, int64_t experts, int64_t depth) {
    count_ = 0;
    for (int64_t e = 0; e < experts; e++) add(e, {e ? offsets[e - 1] : 0, offsets[e]}, depth);
  }

  const RowBlock* begin() const { return blocks_; }
  const RowBlock* end() const { return blocks_ + count_; }
  int64_t size() const { return count_; }

 private:
  DType dtype_;
  RowBlock* blocks_;
  int64_t count_ = 0;
};

// Every thread's memory for the row blocks of runs of up to `rows` rows, of up to this depth. `staged_bytes` is the
// largest `staging_size` of their matrices.
class Workspaces {
 public:
  Workspaces(Scratch& scratch, int threads, DType dtype, int64_t rows, int64_t depth, int64_t staged_bytes)
      : threads(threads),
        dtype(dtype),
        products(scratch, threads, product_size(dtype, std::min(rows, kMostBlockRows), depth)),
        sums(scratch, threads, sums_size(std::min(rows, kMostBlockRows))),
        staged(scratch, threads, staged_bytes) {}

  static int64_t widest_strip(int64_t rows) {
    return std::min(kMostSums / rows / kTileColumns * kTileColumns, kWidestStrip);
  }

  const int threads;
  const DType dtype;
  const PerThread<Words> products;
  const PerThread<float> sums;
  const PerThread<char> staged;

 private:
  static constexpr int64_t kWidestStrip = 4096, kMostSums = kMostBlockRows * kStagedColumns;

  // The limit is rounded down to whole tiles, so a shallower block may pack up to one tile's worth more.
  static int64_t product_size(DType dtype, int64_t rows, int64_t depth) {
    return Product::workspace_size(dtype, std::min(rows, row_block_limit(dtype, depth) + kTileRows), depth);
  }
  static int64_t sums_size(int64_t rows) { return 2 * std::min(rows * kWidestStrip, kMostSums) + rows * kLanes; }
};

template <class Problem>
class Worker {
 public:
  Worker(const Problem& problem, const Workspaces& spaces, int member)
      : problem_(problem),
        product_(spaces.dtype, spaces.products[member]),
        sums_(spaces.sums[member]),
        staged_(spaces.staged[member]) {}

  void add(const RowBlock& block, Range columns) {
    const Matrix matrix = problem_.matrix(block);
    const int64_t widest = needs_staging(matrix) ? kStagedColumns : widest_strip(matrix, block.rows);
    for (int64_t column = columns.begin, width; column < columns.end; column += width) {
      // A ragged last tile is a strip of its own, so that the others can be streamed.
      const int64_t left = columns.end - column;
      width = left < kTileColumns ? left : std::min(left / kTileColumns * kTileColumns, widest);
      const Task task{block, {matrix, {column, column + width}}};
      if (pending_) run(*pending_, &task.strip);
      pending_ = task;
    }
  }

  void finish() {
    if (pending_) run(*pending_, nullptr);
    pending_.reset();
  }

 private:
  struct Task {
    RowBlock block;
    Strip strip;
  };

  int64_t widest_strip(const Matrix& matrix, int rows) const {
    return product_.prefers_wide_strips(matrix, rows) ? Workspaces::widest_strip(rows) : kTileColumns;
  }

  void multiply(const Strip& strip, const Strip* next, Sums sums) {
    if (!needs_staging(strip.matrix)) return product_.multiply(strip, next, sums);
    stage(strip, staged_);
    const auto [matrix, columns] = staged_view(strip, staged_);
    const int64_t widest = widest_strip(matrix, packed_.rows);
    for (int64_t first = columns.begin; first < columns.end; first += widest) {
      product_.multiply({matrix, {first, std::min(first + widest, columns.end)}}, nullptr,
                        {sums.data + first - columns.begin, sums.stride});
    }
  }

  void run(const Task& task, const Strip* next) {
    const RowBlock& block = task.block;
    if (block.expert != packed_.expert || block.first_row != packed_.first_row || block.rows != packed_.rows) {
      product_.reset(block.rows, task.strip.matrix);
      problem_.pack_input(block, product_);
      packed_ = block;
    }
    const Range columns = task.strip.columns;
    const int64_t width = round_up(columns.size(), kTileColumns), offset = problem_.paired_offset();
    // The extra vector keeps rows of sums from falling into one cache set.
    const Sums sums{sums_, (offset ? 2 : 1) * width + kLanes}, paired_sums{sums_ + width, sums.stride};
    if (offset) {
      const Strip paired{task.strip.matrix, {columns.begin + offset, columns.end + offset}};
      multiply(task.strip, &paired, sums);
      multiply(paired, next, paired_sums);
    } else {
      multiply(task.strip, next, sums);
    }
    problem_.epilogue(block, columns, sums, paired_sums);
  }

  const Problem& problem_;
  Product product_;
  float* const sums_;
  char* const staged_;
  std::optional<Task> pending_;
  RowBlock packed_{-1, 0, 0};
};

// A claim counts tiles across a grid with `tiles` to a row. Calls body(row, columns) for each row that it meets.
template <class Body>
void for_rows_of_claim(Range claim, int64_t tiles, int64_t columns, Body body) {
  for (int64_t row = claim.begin / tiles; row * tiles < claim.end; row++) {
    const int64_t first = std::max<int64_t>(claim.begin - row * tiles, 0), end = claim.end - row * tiles;
    body(row, Range{first * kTileColumns, std::min(end * kTileColumns, columns)});
  }
}

// Multiplies every block by all `columns` output columns.
template <class Problem>
void multiply_row_blocks(const Problem& problem, const RowBlocks& blocks, int64_t columns, const Workspaces& spaces) {
  const int64_t tiles = ceil_div(columns, kTileColumns);
  Claims claims(blocks.size() * tiles, spaces.threads, tiles);
  on_team(spaces.threads, [&](int member) {
    Worker<Problem> worker(problem, spaces, member);
    for (Range claim; claims.next(claim);) {
      for_rows_of_claim(claim, tiles, columns,
                        [&](int64_t block, Range own) { worker.add(blocks.begin()[block], own); });
    }
    worker.finish();
  });
}

// Adds an expert's bias, if there is one, for `columns` to every row of the sums.
inline void add_bias(const Tensor& bias, const RowBlock& block, Range columns, Sums sums) {
  if (!bias) return;
  const Line line = Line::row_of(bias, block.expert).from(columns.begin);
  for_vectors(columns.size(), [&](int64_t index, int count) {
    const Floats values = line.read(index, count);
    for (int row = 0; row < block.rows; row++)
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
