#include "gemm/product.h"

#include "gemm/extremes.h"
#include "gemm/integer/product.h"
#include "gemm/microkernel.h"
#include "gemm/panels.h"
#include "gemm/scaled_panels.h"
#include "gemm/stream_codes.h"
#include "gemm/stream_dense.h"
#include "gemm/stream_transposed.h"
#include "gemm/summation.h"
#include "gemm/workspace.h"

namespace moe::cpu {
namespace {

// The most of each weight row that is prefetched at once, so that two slabs fit the L2 cache.
constexpr int64_t kSlabRowBytes = 2048;

// A strip is prefetched and multiplied in slabs of this depth, which is a whole number of blocks.
template <class Math>
int64_t slab_depth(const Matrix& matrix) {
  return matrix.sums_down_columns ? kBlockSteps * Math::kValues : kSlabRowBytes * 8 / matrix.element_bits();
}

template <class Math>
void queue_slab(const Strip& strip, int64_t first, Prefetcher& prefetcher) {
  const Matrix& matrix = strip.matrix;
  if (!matrix.data.has_contiguous_rows()) return;
  const Range depth{first, std::min(first + slab_depth<Math>(matrix), matrix.depth())};
  const Range tile{strip.columns.begin, std::min(strip.columns.begin + kTileColumns, strip.columns.end)};
  const Range rows = matrix.sums_down_columns ? depth : tile;
  const Range columns = matrix.sums_down_columns ? strip.columns : depth;
  for (const Grid* grid : {&matrix.scale, &matrix.zeros}) {
    if (!grid->data || matrix.block_rows != 1 || !grid->has_contiguous_rows()) continue;
    const int64_t group = columns.begin / matrix.block_columns, groups = ceil_div(columns.end, matrix.block_columns);
    prefetcher.add(grid->at(rows.begin, group), (groups - group) * grid->column_stride, rows.size(), grid->row_stride);
  }
  prefetcher.add(matrix.data.at(rows.begin, 0) + matrix.bytes_for(columns.begin), matrix.bytes_for(columns.size()),
                 rows.size(), matrix.data.row_stride);
}

using Streamer = void (*)(Workspace&, int rows, const Strip&, const Strip* next, Sums);

// The streaming kernel for this call, or null if panels are quicker.
template <class Math>
Streamer streamer_for(const Matrix& matrix, int rows, int64_t columns) {
  if (suits_stream_transposed(matrix, rows, columns)) return stream_transposed<Math>;
  if (!can_read_words<Math>(matrix)) return nullptr;
  if (suits_stream_codes(matrix, rows, columns)) return stream_codes<Math>;
  return suits_stream_dense(matrix, rows, columns) ? stream_dense<Math> : nullptr;
}

// One call of Product::multiply that goes through panels.
template <class Math>
class PanelGemm {
 public:
  PanelGemm(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums)
      : space_(space), rows_(rows), matrix_(strip.matrix), strip_(strip), next_(next), sums_(sums) {}

  void run() {
    std::fill_n(ones_, kTileVectors, splat(1));
    if (can_deal(matrix_)) return run_dealt();
    if (!can_read_words<Math>(matrix_)) return run_gathered();
    if (matrix_.quantized()) {
      return with_code_decoder_for<Math>(matrix_.format, matrix_.zeros.data, [&](auto codes) { run_quantized(codes); });
    }
    with_dense_decoder<Math>(matrix_.data.dtype, [&](auto codes) { run_dense(codes); });
  }

 private:
  static constexpr int64_t kBlockDepth = kBlockSteps * Math::kValues;
  static constexpr int64_t kDenseDepth = kDenseSegmentSteps * Math::kValues;
  static constexpr int kManyRows = 8 * Math::kValues;
  static constexpr int64_t kChunkDepth = kChunkSteps * Math::kValues;

  // Prefetches compete with the loads that pack a panel. With many rows, there is time for them all while multiplying.
  Prefetcher& while_packing() { return rows_ < kManyRows ? prefetcher_ : idle_; }

  template <class Codes>
  void run_quantized(Codes) {
    const int64_t ticks = transposing_ticks(4 * kBlockSteps / Codes::kSteps) + kBlockChunks;
    for_blocks<kBlockDepth>(ticks, [&](Range tile, Range depth, DepthBlock block) {
      transpose<Plain, Codes>(tile, depth, space_.spare);
      attach_scales(tile, depth, Codes::kUnit, block);
      decode_panel<Codes>(block, space_.spare, space_.panel, prefetcher_);
      multiply_block<Math>(block, rows_, prefetcher_);
    });
  }

  // Dense weights have no zero points to look up first, so they are decoded as they are transposed.
  template <class Codes>
  void run_dense(Codes) {
    for_blocks<kDenseDepth>(transposing_ticks(4 * kBlockSteps / Codes::kSteps),
                            [&](Range tile, Range depth, DepthBlock block) {
                              transpose<Codes, Plain>(tile, depth, space_.panel);
                              multiply_block<Math>(block, rows_, prefetcher_);
                            });
  }

  // Fills a panel with whole chunks. One of the two decoders is Plain: `Now` decodes here, `Later` in decode_panel.
  template <class Now, class Later>
  MOE_INLINE void transpose(Range tile, Range depth, Words* panel) {
    const int64_t bytes = matrix_.bytes_for(depth.size());
    transpose_words<Now>(matrix_.data.at(tile.begin, 0) + matrix_.bytes_for(depth.begin), matrix_.data.row_stride,
                         tile.size(), bytes, panel, while_packing());
    const int64_t written = ceil_div(bytes, kVectorBytes) * kLanes * Now::kSteps;
    const int64_t read = ceil_div(depth.size(), kChunkDepth) * kChunkSteps / Later::kSteps;
    if (written < read) std::fill(panel + written * kTileVectors, panel + read * kTileVectors, Words{});
  }

  void run_gathered() {
    const int64_t ticks = kBlockChunks + (matrix_.quantized() ? transposing_ticks(kBlockDepth) : 0);
    for_blocks<kDenseDepth>(ticks, [&](Range tile, Range depth, const DepthBlock& block) {
      if (matrix_.sums_down_columns) {
        gather_down_columns<Math>(matrix_, tile, depth, space_.panel, while_packing());
      } else if (matrix_.quantized()) {
        scale_along_rows<Math>(matrix_, tile, depth, space_, while_packing());
      } else {
        gather_along_rows<Math>(matrix_, tile, depth, space_.panel, space_.spare, while_packing());
      }
      multiply_block<Math>(block, rows_, prefetcher_);
    });
  }

  void run_dealt() {
    DealtPanels<Math> panels(strip_, rows_, space_);
    // Streamed rows tick the prefetcher only as they decode.
    const int64_t ticks = kBlockChunks * (rows_ <= panels.kMostDealtRows ? 1 - ticks_per_chunk(rows_) : 1);
    for_blocks<kDenseDepth>(ticks, [&](Range tile, Range depth, const DepthBlock& block) {
      if (!panels.stream_or_fill(tile, depth, block, while_packing())) multiply_block<Math>(block, rows_, prefetcher_);
    });
    panels.put_in_order(sums_);
  }

  void attach_scales(Range tile, Range depth, float unit, DepthBlock& block) {
    const int size = block.segment_chunks * kChunkDepth;
    const int64_t segment = depth.begin >> __builtin_ctz(size), batch = segment - segment % kBatchGroups;
    if (tile.begin != scaled_tile_ || batch != scaled_batch_) {
      const Range segments{batch, std::min(batch + kBatchGroups, ceil_div(matrix_.columns, size))};
      space_.groups.gather_segments(matrix_, tile, segments, size, kTileVectors, unit);
      scaled_tile_ = tile.begin, scaled_batch_ = batch;
    }
    block.scales = space_.groups.scales + (segment - batch) * kTileVectors;
    block.zeros = space_.groups.zeros + (segment - batch) * kTileVectors;
  }

  // Calls body(tile, depth, block) for every kDepth of each tile, in rising depth. `packing_ticks` is how often the
  // body ticks the prefetcher for a whole block, apart from multiplying.
  template <int64_t kDepth, class Body>
  MOE_INLINE void for_blocks(int64_t packing_ticks, Body body) {
    const int64_t total = matrix_.depth(), slab_size = slab_depth<Math>(matrix_);
    const int64_t block_ticks = (rows_ < kManyRows) * packing_ticks + ticks_per_chunk(rows_) * kBlockChunks;
    const int segment_chunks = segment_steps<Math>(matrix_) / kChunkSteps;
    const Range columns = strip_.columns;
    for (int64_t slab = 0; slab < total; slab += slab_size) {
      const int64_t slab_end = std::min(slab + slab_size, total);
      prefetcher_ = {};
      if (slab_end < total) {
        queue_slab<Math>(strip_, slab_end, prefetcher_);
      } else if (next_) {
        queue_slab<Math>(*next_, 0, prefetcher_);
      }
      prefetcher_.pace(ceil_div(columns.size(), kTileColumns) * ceil_div(block_ticks * (slab_end - slab), kBlockDepth));

      for (int64_t column = columns.begin; column < columns.end; column += kTileColumns) {
        for (int64_t first = slab; first < slab_end; first += kDepth) {
          const Range depth{first, std::min(first + kDepth, total)};
          const int chunks = static_cast<int>(ceil_div(depth.size(), kChunkDepth));
          body(Range{column, std::min(column + kTileColumns, columns.end)}, depth,
               DepthBlock{space_.packed_input(first / kBlockDepth, rows_) + first % kBlockDepth / Math::kValues,
                          space_.panel, chunks, segment_chunks, ones_, nullptr, sums_.data + (column - columns.begin),
                          sums_.stride, first == 0});
        }
      }
    }
  }

  Workspace& space_;
  const int rows_;
  const Matrix& matrix_;
  const Strip& strip_;
  const Strip* const next_;
  const Sums sums_;
  Floats ones_[kTileVectors];  // The scales of weights that are summed as dense.
  Prefetcher prefetcher_, idle_;
  int64_t scaled_tile_ = -1, scaled_batch_ = -1;
};

// Packs the strip's columns as input rows, by packing them into panels and transposing those.
template <class Math>
void pack_through_panels(Workspace& space, const Strip& strip) {
  constexpr int64_t kBlockDepth = kBlockSteps * Math::kValues;
  const int rows = static_cast<int>(strip.columns.size());
  Prefetcher idle;
  for (int64_t first = 0; first < strip.matrix.depth(); first += kBlockDepth) {
    const Range depth{first, std::min(first + kBlockDepth, strip.matrix.depth())};
    const int64_t steps = round_up(ceil_div(depth.size(), Math::kValues), kChunkSteps);
    Words* const packed = reinterpret_cast<Words*>(space.packed_input(first / kBlockDepth, rows));
    for (int row = 0; row < rows; row += kTileColumns) {
      const Range tile{strip.columns.begin + row,
                       std::min(strip.columns.begin + row + kTileColumns, strip.columns.end)};
      gather_down_columns<Math>(strip.matrix, tile, depth, space.panel, idle);
      // A last square may spill into the next block's rows, which are written later, or into spare room.
      for (int v = 0; v * kLanes < tile.size(); v++) {
        for (int64_t step = 0; step < steps; step += kLanes) {
          load_transposed(reinterpret_cast<char*>(space.panel + step * kTileVectors + v), kTileVectors * kVectorBytes,
                          packed + ((row + v * kLanes) * kBlockSteps + step) / kLanes, kBlockSteps / kLanes);
        }
      }
    }
    // gemm/stream_codes.h reads to the end of the last segment, so the rest of the block must be zeros.
    for (int row = 0; rows <= kMostCodeRows && row < rows; row++) {
      std::fill_n(space.packed_input(first / kBlockDepth, rows) + row * kBlockSteps + steps, kBlockSteps - steps, 0);
    }
  }
}

void apply_factor(const Strip& strip, int rows, Sums sums) {
  for (int64_t column = 0; column < strip.columns.size(); column += kLanes) {
    const Floats factors = strip.matrix.factors_from(strip.columns.begin + column);
    for (int row = 0; row < rows; row++) store(sums.row(row) + column, load<Floats>(sums.row(row) + column) * factors);
  }
}

Workspace& workspace_at(Words* memory) { return *reinterpret_cast<Workspace*>(memory); }

}  // namespace

int64_t Product::workspace_size(DType dtype, int64_t rows, int64_t depth) {
  const int64_t in_floats = sizeof(Workspace) / kVectorBytes + rows * padded_steps(dtype, depth) / kLanes + kBlockSteps;
  return std::max(in_floats, IntegerProduct::workspace_size(rows, depth));
}

bool Product::prefers_wide_strips(const Matrix& matrix, int rows) const {
  if (integer_bits(dtype_, matrix)) return true;
  return matrix.sums_down_columns ||
         with_math(dtype_, [&](auto math) { return streamer_for<decltype(math)>(matrix, rows, kTileColumns); });
}

void Product::reset(int64_t rows, const Matrix& matrix) {
  rows_ = static_cast<int>(rows), matrix_ = matrix;
  integer_bits_ = integer_bits(dtype_, matrix);
  tiny_input_.reset();
}

void Product::pack_inputs() {
  if (integer_bits_) {
    tiny_input_ = IntegerProduct{workspace_, inputs_, rows_, integer_bits_}.pack(matrix_);
    return;
  }
  for (int row = 0; row < rows_; row++) pack_row(row, inputs_[row], inputs_[std::min(row + 2, rows_ - 1)]);
}

void Product::pack_row(int row, Line values, Line upcoming) {
  with_math(dtype_, [&](auto math) {
    constexpr int64_t kBlockDepth = kBlockSteps * math.kValues;
    const int64_t depth = matrix_.depth();
    uint32_t* to = workspace_at(workspace_).packed_input(0, rows_) + row * kBlockSteps;
    for (int64_t first = 0; first < depth; first += kBlockDepth, to += rows_ * kBlockSteps) {
      const int64_t count = std::min(kBlockDepth, depth - first);
      // Rows lie far apart, and streaming the weights has pushed them out of the cache.
      for (int64_t byte = 0; upcoming.stride == 1 && byte < count * bytes_of(dtype_); byte += kCacheLine) {
        __builtin_prefetch(upcoming.at(first) + byte, 0, 2);
      }
      if (count < kBlockDepth) std::fill_n(to, kBlockSteps, 0);
      write_words<decltype(math)>(values.from(first), count, to);
    }
  });
}

void Product::pack_columns(const Strip& strip) {
  if (strip.matrix.sums_down_columns) {
    return with_math(dtype_, [&](auto math) { pack_through_panels<decltype(math)>(workspace_at(workspace_), strip); });
  }
  pack_rows([&](int row) { return strip.matrix.data.row(strip.columns.begin + row); });
}

void Product::multiply(const Strip& strip, const Strip* next, Sums sums) {
  with_math(dtype_, [&](auto math) {
    using Math = decltype(math);
    Workspace& space = workspace_at(workspace_);
    if (integer_bits_) {
      IntegerProduct{workspace_, inputs_, rows_, integer_bits_}.multiply(strip, next, sums);
    } else if (const Streamer stream = streamer_for<Math>(strip.matrix, rows_, strip.columns.size())) {
      stream(space, rows_, strip, next, sums);
    } else {
      PanelGemm<Math>(space, rows_, strip, next, sums).run();
    }
    if (!integer_bits_ && !scales_partial_sums<Math>(strip.matrix)) return;
    if (strip.matrix.has_factor()) apply_factor(strip, rows_, sums);
    if (!tiny_input_) tiny_input_ = has_tiny_input(inputs_, rows_, matrix_.depth());
    mend_extremes(inputs_, rows_, *tiny_input_, strip, sums);
  });
}

}  // namespace moe::cpu
