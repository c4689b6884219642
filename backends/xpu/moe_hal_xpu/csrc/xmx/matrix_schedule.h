// Which tile of the weight gradient a work-group computes.
#pragma once

#include "device.h"
#include "moe_hal/gpu/schedule.h"

namespace moe::xpu::xmx {

// Every tile of every expert's matrix, with the expert's run as the depth.
class MatrixSchedule {
 public:
  MatrixSchedule(const Groups& groups, int height, int64_t strips, int64_t matrix_rows)
      : groups_(groups),
        height_(height),
        strips_(strips),
        matrix_rows_(matrix_rows),
        tiles_(ceil_div(matrix_rows, height) * strips) {}

  int64_t blocks() const { return tiles_ * groups_.experts; }

  MOE_INLINE Tile tile(const Block& block) const {
    const int32_t expert = block.index() / tiles_, within = block.index() - expert * tiles_;
    const RowRange run = groups_.run(expert);
    if (run.count < 0) {
      block.reject();
      return {};
    }
    const int32_t first = within / strips_ * height_, height = lesser(height_, matrix_rows_ - first);
    const int64_t out_row = int64_t{expert} * matrix_rows_ + first;
    return {expert, first, height, out_row, within % strips_, run.first, run.first + run.count, false};
  }

 private:
  Groups groups_;
  int32_t height_, strips_, matrix_rows_;
  int64_t tiles_;
};

}  // namespace moe::xpu::xmx
