// The GEMMs for decoding, where an expert has a few rows and the time goes into reading its weight.
//
// A work-group multiplies up to four rows by a strip of the weight, which goes from memory straight to registers in
// wide loads, once. There is one barrier, before the epilogue. The host has checked that every run is whole and
// aligned, so the loops hold no other case.

#include "gemm/gemm.h"
#include "moe_hal/gpu/float_run.h"
#include "moe_hal/gpu/frame.h"

namespace moe::xpu {

constexpr int kStreamRows = 4;
constexpr int kChunk = 8;  // Floats are loaded and multiplied this many at a time.

template <class Number>
constexpr int kStreamRun = WeightReader<Number>::kScaled ? 2 * kChunk : kChunk;

struct StreamedRows : Frame<Math> {
  StreamedRows(const Product& product, int width) : Frame(product, kStreamRows, width) {}

  MOE_INLINE void find_rows(const Tile& tile, int64_t* starts) const {
    MOE_UNROLL
    for (int r = 0; r < kStreamRows; r++) {
      starts[r] = r < tile.height && !tile.is_tail ? sources[tile.first + r] * rows.stride[0] : 0;
    }
  }
};

// For a weight whose rows run along the depth. A sub-group takes four of them, and its lanes share the depth.
template <class Number>
struct StreamAlongDepth : StreamedRows {
  using Reader = WeightReader<Number>;
  using Codes = Packed<Number, kStreamRun<Number>>;
  static constexpr int kRun = kStreamRun<Number>, kColumns = 4, kWidth = kColumns * kSubGroups;

  struct Shared {
    float sums[kStreamRows][kWidth];
  };

  Reader reader;

  explicit StreamAlongDepth(const Product& product) : StreamedRows(product, kWidth), reader(product.weight) {}

  MOE_INLINE void operator()(const Block& block, Shared& shared) const {
    const Tile tile = schedule.tile(block);
    if (tile.height == 0) return;
    const int place = block.sub_group_index() * kColumns;
    int64_t starts[kStreamRows];
    find_rows(tile, starts);
    typename Reader::Row lines[kColumns];
    MOE_UNROLL
    for (int c = 0; c < kColumns; c++) {
      // A place past the last column reads column 0, and the epilogue drops it.
      lines[c] = reader.row(tile.expert, greater(0, epilogue.column(kWidth, tile.strip, place + c)));
    }

    float sums[kStreamRows][kColumns] = {};
    MOE_KEEP_LOOP
    for (int32_t depth = block.lane() * kRun; depth < tile.depth_end; depth += kLanes * kRun) {
      add_runs(lines, starts, tile.height, depth, sums);
    }
    MOE_UNROLL
    for (int r = 0; r < kStreamRows; r++) {
      if (r >= tile.height) continue;
      MOE_UNROLL
      for (int c = 0; c < kColumns; c++) {
        const float sum = sycl::reduce_over_group(block.sub_group(), sums[r][c], sycl::plus<float>());
        if (block.lane() == 0) shared.sums[r][place + c] = sum;
      }
    }
    block.sync_local();
    epilogue.finish(block, kWidth, tile, [&](int row, int at) { return shared.sums[row][at]; });
  }

  MOE_INLINE void add_runs(const typename Reader::Row* lines, const int64_t* starts, int height, int32_t depth,
                           float (*sums)[kColumns]) const {
    Codes codes[kColumns];
    typename Reader::Factors factors[kColumns] = {};
    MOE_UNROLL
    for (int c = 0; c < kColumns; c++) {
      codes[c] = Codes::load_wide(lines[c].data + depth / Codes::kPerUnit);
      if (Reader::kScaled) factors[c] = reader.factors(lines[c], depth);
    }
    MOE_UNROLL
    for (int chunk = 0; chunk < kRun; chunk += kChunk) {
      float weights[kColumns][kChunk], inputs[kChunk];
      MOE_UNROLL
      for (int i = 0; i < kColumns * kChunk; i++) {
        weights[i / kChunk][i % kChunk] = reader.scaled(codes[i / kChunk][chunk + i % kChunk], factors[i / kChunk]);
      }
      MOE_UNROLL
      for (int r = 0; r < kStreamRows; r++) {
        if (r >= height) continue;
        load_wide_floats<kChunk>(rows.data, input_dtype<Number>(rows), starts[r] + depth + chunk, inputs);
        MOE_UNROLL
        for (int i = 0; i < kColumns * kChunk; i++) {
          const int c = i % kColumns, k = i / kColumns;
          sums[r][c] = sycl::fma(inputs[k], weights[c][k], sums[r][c]);
        }
      }
    }
  }
};

// For a dense weight whose rows run across the depth, as gpt-oss stores them. A lane takes eight columns, and the
// sub-groups share the depth, four lines at a time.
struct StreamAcrossDepth : StreamedRows {
  static constexpr int kWidth = kChunk * kLanes, kLines = 4;

  struct Shared {
    float parts[kSubGroups][kStreamRows][kWidth];
  };

  Tensor weight;

  explicit StreamAcrossDepth(const Product& product) : StreamedRows(product, kWidth), weight(product.weight.data) {}

  MOE_INLINE void operator()(const Block& block, Shared& shared) const {
    const Tile tile = schedule.tile(block);
    if (tile.height == 0) return;
    const int place = block.lane() * kChunk;
    const int32_t column = greater(0, epilogue.column(kWidth, tile.strip, place));
    int64_t starts[kStreamRows];
    find_rows(tile, starts);

    float sums[kStreamRows][kChunk] = {};
    MOE_KEEP_LOOP
    for (int32_t depth = block.sub_group_index() * kLines; depth < tile.depth_end; depth += kSubGroups * kLines) {
      add_lines(offset_of(weight, tile.expert, depth) + column, starts, tile.height, depth, sums);
    }
    MOE_UNROLL
    for (int i = 0; i < kStreamRows * kChunk; i++) {
      shared.parts[block.sub_group_index()][i / kChunk][place + i % kChunk] = sums[i / kChunk][i % kChunk];
    }
    block.sync_local();
    epilogue.finish(block, kWidth, tile, [&](int row, int at) {
      float sum = 0;
      for (const auto& part : shared.parts) sum += part[row][at];
      return sum;
    });
  }

  MOE_INLINE void add_lines(int64_t corner, const int64_t* starts, int height, int32_t depth,
                            float (*sums)[kChunk]) const {
    float weights[kLines][kChunk];
    MOE_UNROLL
    for (int line = 0; line < kLines; line++) {
      load_wide_floats<kChunk>(weight.data, rows.dtype, corner + line * weight.stride[1], weights[line]);
    }
    MOE_UNROLL
    for (int r = 0; r < kStreamRows; r++) {
      if (r >= height) continue;
      MOE_UNROLL
      for (int line = 0; line < kLines; line++) {
        const float input = load_float(rows, starts[r] + depth + line);
        MOE_UNROLL
        for (int c = 0; c < kChunk; c++) sums[r][c] = sycl::fma(input, weights[line][c], sums[r][c]);
      }
    }
  }
};

bool can_stream(const Product& product) {
  const Weight& weight = product.weight;
  const int64_t depth = product.depth();
  if (!has_aligned_rows(product.rows, 1)) return false;
  if (product.untransposed) {
    return weight.format == Format::kDense && has_aligned_rows(weight.data, 2) &&
           Epilogue<Math>(product).has_runs_of(kChunk) && depth % StreamAcrossDepth::kLines == 0;
  }
  return with_weight_type(weight, [&](auto number) {
    using Kernel = StreamAlongDepth<decltype(number)>;
    return has_aligned_rows(weight.data, 2, Kernel::Codes::kAlignment) && depth % Kernel::kRun == 0 &&
           typename Kernel::Reader(weight).template runs_are_even<Kernel::kRun>();
  });
}

void multiply_streaming(const Product& product, Device& device) {
  const auto run = [&](const auto& kernel) { device.run(kernel.schedule.blocks(), kernel); };
  if (product.untransposed) return run(StreamAcrossDepth(product));
  with_weight_type(product.weight, [&](auto number) { run(StreamAlongDepth<decltype(number)>(product)); });
}

}  // namespace moe::xpu
