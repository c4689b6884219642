// A block's 128 by 128 tile of a product, in fp32, for the tiled GEMM and the weight gradient.
//
// The depth goes by in steps of 16. In each, a thread fetches one run of eight from each operand, and while those are
// in flight, it adds the last step's products to its 8 by 8 sums. Operands are decoded once, on their way into shared
// memory. A warp's threads own neighbouring rows, so in a short tile whole warps skip the arithmetic.
#pragma once

#include "device.h"
#include "moe_hal/gpu/float_run.h"

namespace moe::metax::tile {

constexpr int kSide = 128, kStep = 16, kRun = 8;
constexpr int kQuad = 4;               // Floats in the widest access.
constexpr int kPitch = kSide + kQuad;  // Keeps quads aligned, and moves each step to other banks.
constexpr int kBandRows = 2 * kStep;   // The sums leave through the operands' memory, this many rows at a time.
constexpr int kRunsAcross = kSide / kRun, kRunsAlong = kStep / kRun;
static_assert(kSide * kStep == kThreads * kRun);

struct Shared {
  alignas(kWidestAccess) float rows[kBandRows][kPitch];
};

// Where a thread's run lies in a step. It follows the operand's memory, which runs along the depth or across it.
struct Place {
  int line, level;
  bool across;

  MOE_DEVICE Place(int thread, bool runs_across)
      : line(runs_across ? thread % kRunsAcross * kRun : thread / kRunsAlong),
        level(runs_across ? thread / kRunsAcross : thread % kRunsAlong * kRun),
        across(runs_across) {}

  MOE_DEVICE void put(const float* values, float (*panel)[kPitch]) const {
    if (across) {
      *reinterpret_cast<Packed<Float32, kRun>*>(&panel[level][line]) = Packed<Float32, kRun>::encode(values);
    } else {
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) panel[level + i][line] = values[i];
    }
  }
};

// The run that starts at [row, column], or zeros if it is not `present`.
MOE_DEVICE FloatRun<kRun> fetch_run(const Tensor& matrix, DType dtype, int64_t row, int64_t column, bool present) {
  if (!present) return {};
  const int64_t at = offset_of(matrix, row, column);
  return FloatRun<kRun>::load(matrix.data, dtype, at, matrix.stride[1], matrix.size[1] - column);
}

// A thread's sums: eight rows, by a quad in each half of the columns, so that neighbours read neighbouring banks.
class Sums {
 public:
  MOE_DEVICE explicit Sums(int thread) : row_(thread / kRunsAcross * kRun), column_(thread % kRunsAcross * kQuad) {}
  MOE_DEVICE int first_row() const { return row_; }

  MOE_DEVICE void add_step(const Shared& shared) {
    MOE_UNROLL_ON_GPU
    for (int level = 0; level < kStep; level++) {
      float left[kRun], right[kRun];
      MOE_UNROLL
      for (int half = 0; half < 2; half++) {
        quad(shared.rows[level][row_ + half * kQuad]).decode(left + half * kQuad);
        quad(shared.rows[kStep + level][column_ + half * kSide / 2]).decode(right + half * kQuad);
      }
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) {
        MOE_UNROLL
        for (int j = 0; j < kRun; j++) sums_[i][j] += left[i] * right[j];
      }
    }
  }

  MOE_DEVICE void put_in_band(Shared& shared) const {
    MOE_UNROLL
    for (int i = 0; i < kRun; i++) {
      MOE_UNROLL
      for (int half = 0; half < 2; half++) {
        float* const to = &shared.rows[row_ % kBandRows + i][column_ + half * kSide / 2];
        *reinterpret_cast<Quad*>(to) = Quad::encode(sums_[i] + half * kQuad);
      }
    }
  }

 private:
  using Quad = Packed<Float32, kQuad>;
  MOE_DEVICE static Quad quad(const float& first) { return *reinterpret_cast<const Quad*>(&first); }

  float sums_[kRun][kRun] = {};
  int row_, column_;
};

// An operand has a `place`, `fetch(level)` to load its run of the step that starts there, and `decode(values)`. It
// gives zeros past the depth. `drain(first, count)` is called with those rows of the result in `shared`.
template <class Left, class Right, class Drain>
MOE_DEVICE void multiply(const Block& block, Shared& shared, Left left, Right right, int height, int32_t depth,
                         Drain drain) {
  Sums sums(block.thread());
  for (int32_t level = 0;; level += kStep) {
    if (level < depth) {
      left.fetch(level);
      right.fetch(level);
    }
    if (level > 0 && sums.first_row() < height) sums.add_step(shared);
    block.sync();
    if (level >= depth) break;
    float values[kRun];
    left.decode(values);
    left.place.put(values, shared.rows);
    right.decode(values);
    right.place.put(values, shared.rows + kStep);
    block.sync();
  }
  for (int first = 0; first < height; first += kBandRows) {
    if (sums.first_row() / kBandRows == first / kBandRows) sums.put_in_band(shared);
    block.sync();
    drain(first, lesser(height - first, kBandRows));
    block.sync();
  }
}

}  // namespace moe::metax::tile
