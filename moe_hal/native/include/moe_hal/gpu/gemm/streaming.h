// The GEMM for decoding, where the time goes on fetching weights.
//
// A block takes up to four rows. Each weight goes from memory to one thread's registers and is used there, with no
// barrier until the end. Every thread has 64 bytes in flight, for four columns, and several threads share the depth of
// those columns; their sums are added in order through shared memory. All loads are wide and unguarded, so shapes that
// they do not fit are left to the tiled kernel.
#pragma once

#include "moe_hal/gpu/float_run.h"
#include "moe_hal/gpu/frame.h"

namespace moe::gpu::streaming {

constexpr int kRows = 4, kLines = 4;
constexpr int kPiece = 8;  // The most elements of a row that are decoded at once.
constexpr int kFewestSharers = 16, kMostSharers = 64;

using Sums = float[kRows][kLines];

// Up to four rows of the input. Those past the part's end repeat its last, so that their addresses are good.
class InputRows {
 public:
  template <class Math>
  MOE_DEVICE InputRows(const Frame<Math>& frame, const Tile& part, DType dtype) : dtype_(dtype), count_(part.height) {
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      const int32_t source = frame.sources[part.first + lesser(row, part.height - 1)];
      starts_[row] = frame.rows.template as<char>() + offset_of(frame.rows, source, 0) * bytes_of(dtype);
    }
  }

  template <int kCount>
  MOE_DEVICE void accumulate(int32_t at, const float (&weights)[kLines][kCount], Sums& sums) const {
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      if (row >= count_) continue;
      float values[kCount];
      load_wide_floats<kCount>(starts_[row], dtype_, at, values);
      MOE_UNROLL
      for (int line = 0; line < kLines; line++) {
        MOE_UNROLL
        for (int i = 0; i < kCount; i++) sums[row][line] += values[i] * weights[line][i];
      }
    }
  }

 private:
  const char* starts_[kRows];
  DType dtype_;
  int count_;
};

// One thread's work: four lines, and every `sharers`-th step along their depth.
struct Share {
  int first_line, sharer, sharers, block_lines;

  // A line past the last column reads the first ones, and the epilogue drops it.
  template <class Math>
  MOE_DEVICE int32_t column(const Frame<Math>& frame, const Tile& part, int line) const {
    return greater(frame.epilogue.column(block_lines, part.strip, first_line + line), 0);
  }
};

// For a weight that is contiguous along the depth. Neighbouring threads share their lines.
template <class Number>
struct AlongDepth {
  static constexpr int kRun = kWidestRun<Number>, kCount = lesser(kRun, kPiece);
  using Reader = WeightReader<Number>;
  static constexpr int kGroup = lesser(kRun, Reader::kUsualGroup);  // This many share their scale.
  Reader reader;

  MOE_DEVICE static Share share_of(int thread, int lines) {
    const int sharers = kThreads * kLines / lines;
    return {thread / sharers * kLines, thread % sharers, sharers, lines};
  }

  template <class Math>
  MOE_DEVICE void sum(const Frame<Math>& frame, const Tile& part, const Share& share, Sums& sums) const {
    const InputRows input(frame, part, input_dtype<Number>(frame.rows));
    typename Reader::Row rows[kLines];
    MOE_UNROLL
    for (int line = 0; line < kLines; line++) {
      rows[line] = reader.row(part.expert, share.column(frame, part, line));
    }
    MOE_KEEP_LOOP
    for (int32_t at = share.sharer * kRun; at < part.depth_end; at += share.sharers * kRun) {
      Packed<Number> codes[kLines];
      typename Reader::Factors factors[kLines][kRun / kGroup] = {};
      MOE_UNROLL
      for (int line = 0; line < kLines; line++) {
        codes[line] = Packed<Number>::load_wide(rows[line].data + at / Packed<Number>::kPerUnit);
        MOE_UNROLL
        for (int group = 0; group < kRun / kGroup; group++) {
          if (Reader::kScaled) factors[line][group] = reader.factors(rows[line], at + group * kGroup);
        }
      }
      MOE_UNROLL
      for (int piece = 0; piece < kRun; piece += kCount) {
        float weights[kLines][kCount];
        MOE_UNROLL
        for (int line = 0; line < kLines; line++) {
          MOE_UNROLL
          for (int i = 0; i < kCount; i++)
            weights[line][i] = reader.scaled(codes[line][piece + i], factors[line][piece / kGroup]);
        }
        input.accumulate(at + piece, weights, sums);
      }
    }
  }
};

// For a dense weight that is contiguous across the depth, as some models store theirs. Neighbours take the next lines.
template <class Number>
struct AcrossDepth {
  static constexpr int kCount = kWidestRun<Number>;
  static constexpr int kNeighbours = kThreads / kFewestSharers;
  Tensor data;

  MOE_DEVICE static Share share_of(int thread, int lines) {
    return {thread % kNeighbours * kLines, thread / kNeighbours, kFewestSharers, lines};
  }

  template <class Math>
  MOE_DEVICE void sum(const Frame<Math>& frame, const Tile& part, const Share& share, Sums& sums) const {
    const InputRows input(frame, part, input_dtype<Number>(frame.rows));
    const int32_t column = share.column(frame, part, 0);
    const auto* const top = data.as<typename Number::Unit>() + offset_of(data, part.expert, 0, column);
    MOE_KEEP_LOOP
    for (int32_t at = share.sharer * kCount; at < part.depth_end; at += share.sharers * kCount) {
      float weights[kLines][kCount];
      MOE_UNROLL
      for (int i = 0; i < kCount; i++) {
        const auto run = Packed<Number, kLines>::load_wide(top + (at + i) * data.stride[1]);
        MOE_UNROLL
        for (int line = 0; line < kLines; line++) weights[line][i] = run[line];
      }
      input.accumulate(at, weights, sums);
    }
  }
};

template <class Walk, class Math>
struct StreamingGemm {
  // [row][sharer][line], with one more line to spread the sharers over the banks.
  struct Shared {
    float sums[kRows][kThreads * kLines + kMostSharers];
  };
  Frame<Math> frame;
  Walk walk;
  int lines;

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const Tile part = frame.schedule.tile(block);
    if (part.height == 0) return;
    const Share share = Walk::share_of(block.thread(), lines);
    Sums sums = {};
    if (!part.is_tail) walk.sum(frame, part, share, sums);

    const int pitch = lines + 1;
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      MOE_UNROLL
      for (int line = 0; line < kLines; line++) {
        shared.sums[row][share.sharer * pitch + share.first_line + line] = sums[row][line];
      }
    }
    block.sync_local();
    frame.epilogue.finish(block, lines, part, [&](int row, int line) {
      float total = 0;
      for (int sharer = 0; sharer < share.sharers; sharer++) total += shared.sums[row][sharer * pitch + line];
      return total;
    });
  }
};

template <class Walk, class Device>
void run(const Product& product, int sharers, const Walk& walk, Device& device) {
  using Math = typename Device::Math;
  const int lines = kThreads * kLines / sharers;
  const Frame<Math> frame(product, kRows, lines);
  device.run(frame.schedule.blocks(), StreamingGemm<Walk, Math>{frame, walk, lines});
}

// More threads share a line, and so there are more blocks, until the card is busy or the depth runs out.
inline int choose_sharers(const Product& product, int run) {
  constexpr int64_t kEnoughBlocks = 8 * kFewBlocks;
  const int64_t rows = product.likely_rows(), tiles = greater(lesser(rows, product.weight.experts()), rows / kRows);
  int sharers = kFewestSharers;
  while (sharers < kMostSharers && 2 * sharers * run <= product.depth() &&
         tiles * product.width() * sharers < kEnoughBlocks * kThreads * kLines) {
    sharers *= 2;
  }
  return sharers;
}

template <class Math>
bool fits(const Product& product) {
  if (!has_aligned_rows(product.rows, 1) || !has_aligned_rows(product.weight.data, 2)) return false;
  return with_weight_type(product.weight, [&](auto number) {
    using Walk = AlongDepth<decltype(number)>;
    using Reader = typename Walk::Reader;
    if (product.depth() % Walk::kRun) return false;
    if (product.untransposed) return !Reader::kScaled && Epilogue<Math>(product).has_runs_of(kLines);
    return Reader(product.weight).template runs_are_even<Walk::kGroup>();
  });
}

template <class Device>
void multiply(const Product& product, Device& device) {
  if (product.untransposed) {
    return with_float_type(product.rows.dtype, [&](auto number) {
      run(product, kFewestSharers, AcrossDepth<decltype(number)>{product.weight.data}, device);
    });
  }
  with_weight_type(product.weight, [&](auto number) {
    using Walk = AlongDepth<decltype(number)>;
    run(product, choose_sharers(product, Walk::kRun), Walk{typename Walk::Reader(product.weight)}, device);
  });
}

}  // namespace moe::gpu::streaming
