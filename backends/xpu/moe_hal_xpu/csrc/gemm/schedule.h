// Which tile of a grouped product a work-group computes. The host never reads the offsets, so it launches a grid that
// is large enough for any, and each work-group finds its own place. Nothing here is sized by the number of experts.
#pragma once

#include "device.h"
#include "moe_hal/gpu/groups.h"

namespace moe::xpu {

struct Tile {
  int32_t expert;
  int32_t first, height;  // Rows of the left operand. A work-group with none has nothing to do.
  int64_t out_row;
  int32_t strip;  // Which run of columns.
  int32_t depth_begin, depth_end;
  bool is_tail;  // Its rows come after the last expert's, and give zeros.
};

// For rows · W. Neighbouring work-groups take the strips of one run of rows, which so stays in cache.
class RowSchedule {
 public:
  RowSchedule(const RowTiles& tiles, int64_t strips, int64_t depth, bool fills_tail)
      : tiles_(tiles), strips_(strips), depth_(depth), fills_tail_(fills_tail) {}

  int64_t blocks() const { return tiles_.count() * strips_; }

  MOE_INLINE Tile tile(const Block& block) const {
    tiles_.groups().check(block);
    const int32_t number = block.index() / strips_, strip = block.index() - int64_t{number} * strips_;
    const RowRange rows = tiles_[number];
    const bool is_tail = rows.expert == tiles_.groups().experts;
    if (rows.count <= 0 || (is_tail && !fills_tail_)) return {};
    return {rows.expert, rows.first, rows.count, rows.first, strip, 0, is_tail ? 0 : depth_, is_tail};
  }

 private:
  RowTiles tiles_;
  int32_t strips_, depth_;
  bool fills_tail_;
};

// For gradᵀ · rows: every tile of every expert's matrix, with the expert's run as the depth.
template <int kHeight>
class MatrixSchedule {
 public:
  MatrixSchedule(const Groups& groups, int64_t strips, int64_t matrix_rows)
      : groups_(groups), strips_(strips), matrix_rows_(matrix_rows), tiles_(ceil_div(matrix_rows, kHeight) * strips) {}

  int64_t blocks() const { return tiles_ * groups_.experts; }

  MOE_INLINE Tile tile(const Block& block) const {
    const int32_t expert = block.index() / tiles_, within = block.index() - expert * tiles_;
    const RowRange run = groups_.run(expert);
    if (run.count < 0) {
      block.reject();
      return {};
    }
    const int32_t first = within / strips_ * kHeight, height = lesser(kHeight, matrix_rows_ - first);
    const int64_t out_row = int64_t{expert} * matrix_rows_ + first;
    return {expert, first, height, out_row, within % strips_, run.first, run.first + run.count, false};
  }

 private:
  Groups groups_;
  int32_t strips_, matrix_rows_;
  int64_t tiles_;
};

}  // namespace moe::xpu
