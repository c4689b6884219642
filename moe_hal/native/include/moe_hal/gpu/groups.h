// The experts' runs of rows: checking their offsets, and cutting them into tiles with no pass beforehand.
#pragma once

#include "moe_hal/gpu/block.h"

namespace moe::gpu {

struct RowRange {
  int32_t expert, first, count;
};

// The rows after the last offset are one more run, whose expert is E.
struct Groups {
  const int32_t* offsets;
  int32_t experts, rows;

  Groups(const Tensor& ends, int64_t row_count)
      : offsets(ends.as<int32_t>()),
        experts(static_cast<int32_t>(ends.size[0])),
        rows(static_cast<int32_t>(row_count)) {}

  MOE_INLINE int32_t start(int32_t expert) const { return expert ? offsets[expert - 1] : 0; }

  // A run whose offsets are bad has a count of -1.
  MOE_INLINE RowRange run(int32_t expert) const {
    // Choosing between two loads would make clang choose between their addresses, and so give `rows` one on the stack.
    const int32_t first = start(expert), last = start(lesser(expert + 1, experts)),
                  end = expert < experts ? last : rows;
    return {expert, first, 0 <= first && first <= end && end <= rows ? end - first : -1};
  }

  // One block looks at them all, since a search need not meet the bad one.
  template <class Block>
  MOE_DEVICE void check(const Block& block) const {
    for (int32_t expert = block.thread(); block.index() == 0 && expert < experts; expert += kThreads) {
      if (run(expert).count < 0) block.reject();
    }
  }
};

// Numbers the tiles so that a binary search of the offsets finds each. Some numbers have no tile.
//
// Expert e's tiles begin at number e + start / height. Where rows are scarce, as in decoding, fewer numbers go unused
// if a tile takes that of its first row.
class RowTiles {
 public:
  RowTiles(const Groups& groups, int height)
      : groups_(groups), height_(height), by_row_(groups.rows <= ceil_div(groups.rows, height) + groups.experts) {}

  int64_t count() const { return by_row_ ? groups_.rows : ceil_div(groups_.rows, height_) + groups_.experts; }
  MOE_INLINE const Groups& groups() const { return groups_; }

  // The count is 0 or less if there is no such tile.
  MOE_INLINE RowRange operator[](int32_t number) const {
    int32_t low = 0, high = groups_.experts;
    while (low < high) {
      const int32_t middle = high - (high - low) / 2;
      if (first_number(middle) <= number) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const RowRange run = groups_.run(low);
    const int64_t skipped = (number - first_number(low)) * (by_row_ ? 1 : height_);
    if (skipped >= run.count || static_cast<int32_t>(skipped) % height_) return {low, 0, 0};
    return {low, run.first + static_cast<int32_t>(skipped), lesser(run.count - static_cast<int32_t>(skipped), height_)};
  }

 private:
  MOE_INLINE int64_t first_number(int32_t expert) const {
    const int32_t start = groups_.start(expert);
    return by_row_ ? start : int64_t{expert} + start / height_;
  }

  Groups groups_;
  int32_t height_;
  bool by_row_;
};

}  // namespace moe::gpu
