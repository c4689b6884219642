// Tiles on the ordinary units, in fp32, for any type, shape, stride or scale grid.
//
// In a step of 16, a thread fetches one run of eight from each operand. It keeps 8 by 8 sums, or 4 by 8 in a tile of
// 64 rows, for cards with fewer registers. Neighbours own the same rows, so in a short tile whole warps do no sums.
#pragma once

#include "moe_hal/gpu/float_run.h"
#include "moe_hal/gpu/gemm/tile.h"
#include "moe_hal/gpu/weights.h"

namespace moe::gpu::tile::vector_units {

constexpr int kStep = 16, kRunsAlong = kStep / kRun;
static_assert(kColumns * kStep == kThreads * kRun);

using Panel = float[kStep][kPitch];

// Where a thread's run lies in a step. It follows the operand's memory.
struct Place {
  int line, level;
  bool across;

  MOE_DEVICE Place(int thread, bool runs_across)
      : line(runs_across ? thread % kRunsAcross * kRun : thread / kRunsAlong),
        level(runs_across ? thread / kRunsAcross : thread % kRunsAlong * kRun),
        across(runs_across) {}

  MOE_DEVICE void put(const float* values, Panel& panel) const {
    if (across) {
      *reinterpret_cast<Packed<Float32, kRun>*>(&panel[level][line]) = Packed<Float32, kRun>::encode(values);
    } else {
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) panel[level + i][line] = values[i];
    }
  }
};

class Floats {
 public:
  template <class IndexAt>
  MOE_DEVICE Floats(int thread, const Matrix& matrix, Walk walk, IndexAt index_at)
      : place_(thread, walk.across), matrix_(matrix), depth_(walk.depth), index_(index_at(place_.line)) {}

  MOE_DEVICE void fetch(int32_t level) {
    level += place_.level;
    run_ = {};
    if (index_ < 0 || level >= depth_) return;
    const int32_t row = place_.across ? level : index_, column = place_.across ? index_ : level;
    const int64_t at = matrix_.start + row * matrix_.row_stride + column * matrix_.column_stride;
    run_ = FloatRun<kRun>::load(matrix_.data, matrix_.dtype, at, matrix_.column_stride, matrix_.columns - column);
  }

  MOE_DEVICE void put(Panel& panel) const {
    float values[kRun];
    run_.decode(matrix_.dtype, values);
    place_.put(values, panel);
  }

 private:
  Place place_;
  Matrix matrix_;
  int32_t depth_, index_;
  FloatRun<kRun> run_ = {};
};

// Along the depth, a thread keeps one row of the weight and moves through it. Across, it keeps its columns.
template <class Number>
class Codes {
 public:
  using Reader = WeightReader<Number>;

  static bool can_read(const Reader&) { return true; }

  template <class IndexAt>
  MOE_DEVICE Codes(int thread, const Reader& reader, int32_t expert, Walk walk, IndexAt index_at)
      : place_(thread, walk.across),
        reader_(reader),
        expert_(expert),
        depth_(walk.depth),
        index_(index_at(place_.line)),
        row_(reader.row(expert, walk.across ? 0 : greater(index_, 0))) {}

  MOE_DEVICE void fetch(int32_t level) {
    column_ = level += place_.level;
    if (place_.across) {
      row_ = reader_.row(expert_, lesser(level, depth_ - 1));
      column_ = level < depth_ && index_ >= 0 ? index_ : static_cast<int32_t>(reader_.weight().columns());
    }
    run_ = reader_.template fetch<kRun>(row_, column_);
  }

  MOE_DEVICE void put(Panel& panel) const {
    float values[kRun];
    reader_.decode(run_, row_, column_, values);
    place_.put(values, panel);
  }

 private:
  Place place_;
  const Reader& reader_;
  int32_t expert_, depth_, index_, column_ = 0;
  typename Reader::Row row_;
  typename Reader::template Run<kRun> run_ = {};
};

// `kRows` rows, by a quad in each half of the columns, so that neighbours read neighbouring banks.
template <int kRows>
class Sums {
 public:
  MOE_DEVICE Sums(int thread, int height)
      : row_(thread / kRunsAcross * kRows), column_(thread % kRunsAcross * kQuad), idle_(row_ >= height) {}

  MOE_DEVICE void add_step(const Panel& lefts, const Panel& rights, int32_t) {
    if (idle_) return;
    MOE_UNROLL_ON_GPU
    for (int level = 0; level < kStep; level++) {
      float left[kRows], right[kRun];
      MOE_UNROLL
      for (int i = 0; i < kRows; i += kQuad) quad(lefts[level][row_ + i]).decode(left + i);
      MOE_UNROLL
      for (int half = 0; half < 2; half++) quad(rights[level][column(half)]).decode(right + half * kQuad);
      MOE_UNROLL
      for (int i = 0; i < kRows; i++) {
        MOE_UNROLL
        for (int j = 0; j < kRun; j++) sums_[i][j] += left[i] * right[j];
      }
    }
  }

  MOE_DEVICE void put_in_band(Band& band, int first) const {
    if (row_ / kBandRows != first / kBandRows) return;
    MOE_UNROLL
    for (int i = 0; i < kRows; i++) {
      MOE_UNROLL
      for (int half = 0; half < 2; half++) {
        *reinterpret_cast<Quad*>(&band[row_ % kBandRows + i][column(half)]) = Quad::encode(sums_[i] + half * kQuad);
      }
    }
  }

 private:
  using Quad = Packed<Float32, kQuad>;
  MOE_DEVICE static Quad quad(const float& first) { return *reinterpret_cast<const Quad*>(&first); }
  MOE_DEVICE int column(int half) const { return column_ + half * kColumns / 2; }

  float sums_[kRows][kRun] = {};
  int row_, column_;
  bool idle_;
};

}  // namespace moe::gpu::tile::vector_units

namespace moe::gpu::tile {

template <int kHeight>
struct VectorUnits {
  static_assert(kHeight == 64 || kHeight == 128);
  static constexpr int kRows = kHeight, kStep = vector_units::kStep;
  using Panel = vector_units::Panel;
  using Floats = vector_units::Floats;
  template <class Number>
  using Codes = vector_units::Codes<Number>;
  using Sums = vector_units::Sums<kRows * kRunsAcross / kThreads>;
};

}  // namespace moe::gpu::tile
