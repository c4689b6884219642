// The weight gradient where `grad` has one column: a weighted sum of each run of rows, as biases and tokens need.
//
// A thread takes a few columns. Short runs get one team each. Long ones are dealt among several teams of a block, whose
// sums are then added in order.
#pragma once

#include "moe_hal/gpu/groups.h"
#include "moe_hal/gpu/packed.h"

namespace moe::gpu {

class RunSums {
 public:
  static constexpr int kRun = 8;

  struct Shared {
    float partial[kRun][kThreads];
  };

  explicit RunSums(const GroupedWeightGradArgs& args)
      : args_(args),
        groups_(args.offsets, args.rows.size[0]),
        by_run_(greater(groups_.rows / greater(groups_.experts, 1) / kRowsPerThread, 1)),
        lanes_(lesser<int64_t>(ceil_div(args.rows.size[1], kRun), greater(by_run_.count(), kFewestLanes))),
        slices_(lesser(by_run_.size(), lanes_.count())),
        spans_(static_cast<uint32_t>(ceil_div(args.rows.size[1], kRun * lanes_.size()))) {}

  int64_t blocks() const { return ceil_div(groups_.experts, runs_per_block()) * spans_; }

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const uint32_t index = static_cast<uint32_t>(block.index());
    const int me = block.thread(), team = lanes_.team(me), slice = slices_.lane(team);
    const int64_t expert = int64_t{index / spans_} * runs_per_block() + slices_.team(team);
    const int64_t width = args_.rows.size[1],
                  column = (int64_t{index % spans_} * lanes_.size() + lanes_.lane(me)) * kRun;
    const bool inside = expert < groups_.experts && column < width;
    const RowRange run = inside ? groups_.run(static_cast<int32_t>(expert)) : RowRange{};
    if (run.count < 0) block.reject();

    float sums[kRun] = {};
    for (int64_t row = int64_t{run.first} + slice; row < int64_t{run.first} + run.count; row += slices_.size()) {
      const float weight = load_float(args_.grad, offset_of(args_.grad, row, 0));
      float values[kRun];
      load_floats<kRun>(args_.rows, row, column, values);
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) sums[i] += weight * values[i];
    }
    if (slices_.size() > 1) {
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) shared.partial[i][me] = sums[i];
      block.sync();
      for (int other = 1; slice == 0 && other < slices_.size(); other++) {
        MOE_UNROLL
        for (int i = 0; i < kRun; i++) sums[i] += shared.partial[i][me + other * lanes_.size()];
      }
    }
    if (inside && slice == 0) store_floats<kRun>(args_.out, expert * width + column, sums, width - column);
  }

 private:
  static constexpr int kRowsPerThread = 8;
  static constexpr int kFewestLanes = 8;  // They read a whole cache line.

  MOE_INLINE int runs_per_block() const { return lanes_.count() / slices_.size(); }

  GroupedWeightGradArgs args_;
  Groups groups_;
  Teams by_run_, lanes_, slices_;
  uint32_t spans_;
};

template <class Device>
void sum_runs(const GroupedWeightGradArgs& args, Device& device) {
  const RunSums kernel(args);
  device.run(kernel.blocks(), kernel);
}

}  // namespace moe::gpu
