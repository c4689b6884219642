// The auxiliary loss. Each block sums a run of tokens, and if there are several, one more block sums their results.
#pragma once

#include "moe_hal/gpu/block.h"

namespace moe::gpu {

// Writes factor · Σ values[t, e] · counts[e] over each block's rows. Left out, the counts are 1.
struct WeightedSum {
  struct Shared {
    float partial[kThreads];
  };
  Tensor values, counts;
  float* out;
  float factor;
  int64_t block_rows;
  Teams by_row, whole_block;

  MOE_DEVICE float count(int64_t e) const {
    if (!counts) return 1.0f;
    if (counts.dtype == DType::kInt16) return counts.as<int16_t>()[e];
    const bool integers = counts.dtype == DType::kInt32 || counts.dtype == DType::kInt64;
    return integers ? static_cast<float>(counts.id(e)) : load_float(counts, e);
  }

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const int64_t first = block.index() * block_rows, end = lesser(first + block_rows, values.size[0]);
    float total = 0;
    for (int64_t e = by_row.lane(block.thread()); e < values.size[1]; e += by_row.size()) {
      const int64_t my_first = first + by_row.team(block.thread());
      float sum = 0;
      for (int64_t t = my_first; t < end; t += by_row.count()) sum += load_float(values, offset_of(values, t, e));
      if (my_first < end) total += sum * count(e);
    }
    total = whole_block.sum(block, shared.partial, total);
    if (block.thread() == 0) out[block.index()] = total * factor;
  }
};

template <class Device>
void aux_loss(const AuxLossArgs& args, Scratch& scratch, Device& device) {
  constexpr int64_t kBlockElements = 16 * kThreads, kMostBlocks = 1024;
  const int64_t tokens = args.probs.size[0], columns = args.probs.size[1];
  const int64_t block_rows = greater(ceil_div(kBlockElements, columns), ceil_div(tokens, kMostBlocks));
  const int64_t blocks = ceil_div(tokens, block_rows);
  float* const parts = blocks > 1 ? scratch.take<float>(blocks) : args.out.as<float>();
  if (scratch.falls_short()) return;

  const Teams whole(kThreads);
  const float factor = static_cast<float>(args.factor);
  device.run(blocks, WeightedSum{args.probs, args.counts, parts, factor, block_rows, Teams(columns), whole});
  if (blocks == 1) return;
  const Tensor row{parts, DType::kFloat32, {1, blocks, 1}, {0, 1, 0}};
  device.run(1, WeightedSum{row, {}, args.out.as<float>(), 1.0f, 1, whole, whole});
}

}  // namespace moe::gpu
