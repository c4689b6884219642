// Which tile of a grouped product a block computes. The host never reads the offsets, so it launches a grid that is
// large enough for any, and each block finds its own place. Nothing here is sized by the number of experts.
#pragma once

#include "moe_hal/gpu/groups.h"
#include "moe_hal/gpu/product.h"

namespace moe::gpu {

struct Tile {
  int32_t expert;
  int32_t first, height;  // Rows of the left operand. A block with none has nothing to do.
  int64_t out_row;
  int32_t strip;  // Which run of columns.
  int32_t depth_begin, depth_end;
  bool is_tail;  // Its rows come after the last expert's, and give zeros.
};

// Neighbouring blocks run together, so what they have in common is read from memory once.
enum class Neighbours { kShareRows, kShareWeights };

template <Neighbours kNeighbours>
class RowSchedule {
 public:
  RowSchedule(const Product& product, int height, int width)
      : tiles_(Groups(product.offsets, product.height()), height),
        blocks_(tiles_.count() * ceil_div(product.width(), width)),
        neighbours_(static_cast<uint32_t>(kShareRows ? ceil_div(product.width(), width) : tiles_.count())),
        depth_(static_cast<int32_t>(product.depth())),
        zero_tail_(product.zero_tail) {}

  int64_t blocks() const { return blocks_; }

  template <class Block>
  MOE_DEVICE Tile tile(const Block& block) const {
    tiles_.groups().check(block);
    const uint32_t index = static_cast<uint32_t>(block.index());
    const int32_t slow = index / neighbours_, fast = index % neighbours_;
    const RowRange rows = tiles_[kShareRows ? slow : fast];
    const bool is_tail = rows.expert == tiles_.groups().experts;
    if (rows.count <= 0 || (is_tail && !zero_tail_)) return {};
    return {rows.expert, rows.first,           rows.count, rows.first, kShareRows ? fast : slow,
            0,           is_tail ? 0 : depth_, is_tail};
  }

 private:
  static constexpr bool kShareRows = kNeighbours == Neighbours::kShareRows;

  RowTiles tiles_;
  int64_t blocks_;
  uint32_t neighbours_;
  int32_t depth_;
  bool zero_tail_;
};

}  // namespace moe::gpu
