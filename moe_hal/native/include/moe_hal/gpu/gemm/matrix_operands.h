// How operands reach the matrix units: as 16-bit numbers in panels of 128 lines by 64 levels.
//
// A thread moves four runs of eight in a step. Where an operand's rows run across the depth, as in backward, those are
// four neighbouring levels, and the thread transposes them in its registers.
#pragma once

#include "moe_hal/gpu/gemm/tile.h"
#include "moe_hal/gpu/weights.h"

namespace moe::gpu::tile::matrix_units {

constexpr int kStep = 64, kRunsAlong = kStep / kRun, kRuns = kColumns * kRunsAlong / kThreads;

// `Half` is Bfloat16 or Float16.
template <class Half>
struct Panel {
  using Run = Packed<Half, kRun>;
  Run runs[kColumns][kRunsAlong];

  // A line fills the banks, so its runs are permuted. Eight lines in a row then keep any one run in different banks,
  // as do eight lines that are eight apart. That spares the padding, so two blocks fit in 64 KiB.
  MOE_DEVICE static int place(int line, int run) {
    const int key = line ^ line >> 3;
    return run ^ ((key & 1) << 2 | (key >> 1 & 3));
  }
  MOE_DEVICE Run get(int line, int run) const { return runs[line][place(line, run)]; }
  MOE_DEVICE void put(int line, int run, const Run& values) { runs[line][place(line, run)] = values; }

  // `levels` are lines `line` to `line + 7` of four levels, from `level` on.
  MOE_DEVICE void put_transposed(int line, int level, const Run (&levels)[kRuns]) {
    using Column = Packed<Half, kRuns>;
    MOE_UNROLL
    for (int i = 0; i < kRun; i++) {
      const auto pair = [&](int first) {
        const uint32_t low = levels[first].words[i / 2], high = levels[first + 1].words[i / 2];
        return i % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
      };
      Run& run = runs[line + i][place(line + i, level / kRun)];
      reinterpret_cast<Column*>(&run)[level % kRun / kRuns] = Column{{pair(0), pair(2)}};
    }
  }
};

// Along the depth, eight neighbours read one line's 128 bytes, and a thread's runs are in four lines.
template <class Half>
class Floats {
 public:
  template <class IndexAt>
  MOE_DEVICE Floats(int thread, const Matrix& matrix, Walk walk, IndexAt index_at)
      : across_(walk.across),
        line_(across_ ? thread % kRunsAcross * kRun : thread / kRunsAlong),
        level_(across_ ? thread / kRunsAcross * kRuns : thread % kRunsAlong * kRun),
        depth_(walk.depth - level_),
        stride_(matrix.column_stride),
        level_stride_(across_ ? matrix.row_stride : matrix.column_stride) {
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) {
      const int32_t index = index_at(across_ ? line_ : line_ + i * kLineGap);
      const int32_t row = across_ ? level_ + i : index, column = across_ ? index : level_;
      const int64_t at = matrix.start + row * matrix.row_stride + column * stride_;
      starts_[i] = index < 0 ? nullptr : static_cast<const uint16_t*>(matrix.data) + at;
      width_ = static_cast<int32_t>(matrix.columns - column);
    }
  }

  MOE_DEVICE void fetch(int32_t level) {
    const int32_t left = depth_ - level;
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) {
      const bool present = starts_[i] && left > (across_ ? i : 0);
      runs_[i] = present ? Run::load(starts_[i] + level * level_stride_, stride_, across_ ? width_ : left) : Run{};
    }
  }

  MOE_DEVICE void put(Panel<Half>& panel) const {
    if (across_) return panel.put_transposed(line_, level_, runs_);
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) panel.put(line_ + i * kLineGap, level_ / kRun, runs_[i]);
  }

 private:
  using Run = Packed<Half, kRun>;
  static constexpr int kLineGap = kThreads / kRunsAlong;

  bool across_;
  int line_, level_;
  int32_t depth_, width_;
  int64_t stride_, level_stride_;
  const uint16_t* starts_[kRuns];
  Run runs_[kRuns] = {};
};

// A weight's value is made in fp32 and rounded once. Along the depth, a thread's runs follow each other in one line, so
// that they share their loads and their scale.
template <class Half, class Number>
class Codes {
 public:
  using Reader = WeightReader<Number>;

  static bool can_read(const Reader& reader) { return reader.template runs_are_even<kGroup>(); }

  template <class IndexAt>
  MOE_DEVICE Codes(int thread, const Reader& reader, int32_t expert, Walk walk, IndexAt index_at)
      : reader_(reader),
        across_(walk.across),
        line_(across_ ? thread % kRunsAcross * kRun : thread / kSharers),
        level_(across_ ? thread / kRunsAcross * kRuns : thread % kSharers * kShare),
        expert_(expert),
        depth_(walk.depth),
        index_(index_at(line_)),
        row_(reader.row(expert, across_ ? 0 : greater(index_, 0))) {}

  MOE_DEVICE void fetch(int32_t level) {
    level += level_;
    left_ = depth_ - level;
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) runs_[i] = {};
    if (index_ < 0) return;
    across_ ? fetch_across(level) : fetch_along(level);
  }

  MOE_DEVICE void put(Panel<Half>& panel) const {
    Halves halves[kRuns];
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) halves[i] = rounded(runs_[i]);
    if (across_) return panel.put_transposed(line_, level_, halves);
    // Past the row's end the codes are 0, but their value need not be, and might even round to infinity.
    if (left_ < kShare) {
      MOE_UNROLL
      for (int i = 0; i < kShare; i++)
        halves[i / kRun].words[i % kRun / 2] &= i < left_ ? ~0u : ~(0xffffu << i % 2 * 16);
    }
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) panel.put(line_, level_ / kRun + i, halves[i]);
  }

 private:
  using Run = typename Reader::template Run<kRun>;
  using Halves = Packed<Half, kRun>;
  static constexpr int kShare = kRuns * kRun, kSharers = kStep / kShare;
  static constexpr int kGroup = lesser(kShare, Reader::kUsualGroup), kWords = Packed<Number, kRun>::kWords;

  MOE_DEVICE void fetch_across(int32_t level) {
    MOE_UNROLL
    for (int i = 0; i < kRuns; i++) {
      if (i < left_) runs_[i] = reader_.template fetch<kRun>(reader_.row(expert_, level + i), index_);
    }
  }

  MOE_DEVICE void fetch_along(int32_t level) {
    MOE_UNROLL
    for (int first = 0; first < kShare; first += kGroup) {
      const auto group = reader_.template fetch<kGroup>(row_, level + first);
      MOE_UNROLL
      for (int word = 0; word < kGroup / kRun * kWords; word++) {
        Run& run = runs_[first / kRun + word / kWords];
        run.codes.words[word % kWords] = group.codes.words[word];
        run.factors = group.factors;
      }
    }
  }

  MOE_DEVICE Halves rounded(const Run& run) const {
    float values[kRun];
    MOE_UNROLL
    for (int i = 0; i < kRun; i++) values[i] = reader_.scaled(run.codes[i], run.factors);
    return Halves::encode(values);
  }

  const Reader& reader_;
  bool across_;
  int line_, level_;
  int32_t expert_, depth_, index_, left_ = 0;
  typename Reader::Row row_;
  Run runs_[kRuns] = {};
};

}  // namespace moe::gpu::tile::matrix_units
