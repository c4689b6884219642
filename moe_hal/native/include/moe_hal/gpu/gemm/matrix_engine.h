// Tiles of 128 by 128 on a warp's matrix instruction, for bf16 and fp16.
//
// The warps stand in two rows, and take the tile's rows 16 at a time by turns, so that a short tile keeps all of them
// busy. With 64 lanes, a warp keeps 64 by 64 sums, and issues 64 instructions for the 16 wide loads of a step.
//
// An `Instruction` adds A · B to C, where A is 16 by 16, and B and C have kLanes / 4 columns. It says:
//
//   kLanes                           The width of a warp: 32 or 64.
//   line(lane)                       The column of B that a lane holds, and its row of A. With 32 lanes it also holds
//                                    the row 8 further down.
//   quarter(lane)                    Which quarter of the depth it holds of those: the same four levels in A and in B.
//   sum_row, sum_column (lane, i)    Where the lane's four elements of C lie.
//   multiply<Half>(a, b, c)          The instruction, on a lane's `Packed<Half, 4>` for each row and column.
//
// Which four levels make a quarter does not matter, since they are summed. So a lane loads eight in a row from the
// panels, and spends them on two instructions.
#pragma once

#include "moe_hal/gpu/gemm/matrix_operands.h"

namespace moe::gpu::tile::matrix_units {

template <class Instruction, class Half>
class Sums {
 public:
  MOE_DEVICE Sums(int thread, int height)
      : lane_(thread % kLanes),
        row_(thread / kLanes / kWarpsAcross * kSide),
        column_(thread / kLanes % kWarpsAcross * kAcross * kLines),
        height_(height) {}

  // `depth` is what was left of it when the step began.
  MOE_DEVICE void add_step(const Panel<Half>& lefts, const Panel<Half>& rights, int32_t depth) {
    if (row_ >= height_) return;
    MOE_UNROLL_ON_GPU
    for (int first = 0; first < kRunsAlong; first += kQuarters) {
      if (first * kRun < depth) add_runs(lefts, rights, first + Instruction::quarter(lane_));
    }
  }

  MOE_DEVICE void put_in_band(Band& band, int first) const {
    MOE_UNROLL
    for (int down = 0; down < kDown; down++) {
      if (down * kBandRows != first) continue;
      MOE_UNROLL
      for (int at = 0; at < kAcross * kSums; at++) {
        const int across = at / kSums, i = at % kSums;
        const int column = column_ + across * kLines + Instruction::sum_column(lane_, i);
        band[row_ + Instruction::sum_row(lane_, i)][column] = sums_[down][across][i];
      }
    }
  }

 private:
  static constexpr int kSide = 16, kQuarters = 4, kSums = 4;
  static constexpr int kLanes = Instruction::kLanes, kLines = kLanes / kQuarters, kLeftLines = kSide / kLines;
  static constexpr int kWarpsAcross = kThreads / kLanes / (kBandRows / kSide);
  static constexpr int kDown = kColumns / kBandRows, kAcross = kColumns / kWarpsAcross / kLines;
  static_assert(kLanes == 32 || kLanes == 64);

  using Run = Packed<Half, kRun>;
  using Quarter = Packed<Half, kRun / 2>;

  MOE_DEVICE static Quarter part_of(const Run& run, int part) {
    return {{run.words[2 * part], run.words[2 * part + 1]}};
  }

  // All loads come first, so that none waits behind a branch.
  MOE_DEVICE void add_runs(const Panel<Half>& lefts, const Panel<Half>& rights, int run) {
    const int line = Instruction::line(lane_);
    Run left[kDown][kLeftLines], right[kAcross];
    MOE_UNROLL
    for (int across = 0; across < kAcross; across++) right[across] = rights.get(column_ + across * kLines + line, run);
    MOE_UNROLL
    for (int at = 0; at < kDown * kLeftLines; at++) {
      const int down = at / kLeftLines, i = at % kLeftLines;
      left[down][i] = lefts.get(down * kBandRows + row_ + i * kLines + line, run);
    }
    MOE_UNROLL
    for (int down = 0; down < kDown; down++) {
      if (down * kBandRows + row_ < height_) add_row(left[down], right, sums_[down]);
    }
  }

  MOE_DEVICE static void add_row(const Run (&left)[kLeftLines], const Run (&right)[kAcross],
                                 float (&sums)[kAcross][kSums]) {
    MOE_UNROLL_ON_GPU
    for (int part = 0; part < 2; part++) {
      Quarter a[kLeftLines];
      MOE_UNROLL
      for (int i = 0; i < kLeftLines; i++) a[i] = part_of(left[i], part);
      MOE_UNROLL_ON_GPU
      for (int across = 0; across < kAcross; across++) {
        Instruction::template multiply<Half>(a, part_of(right[across], part), sums[across]);
      }
    }
  }

  float sums_[kDown][kAcross][kSums] = {};
  int lane_, row_, column_, height_;
};

}  // namespace moe::gpu::tile::matrix_units

namespace moe::gpu::tile {

template <class Instruction, class Half>
struct MatrixUnits {
  static constexpr int kRows = kColumns, kStep = matrix_units::kStep;
  using Panel = matrix_units::Panel<Half>;
  using Floats = matrix_units::Floats<Half>;
  template <class Number>
  using Codes = matrix_units::Codes<Half, Number>;
  using Sums = matrix_units::Sums<Instruction, Half>;
};

}  // namespace moe::gpu::tile
