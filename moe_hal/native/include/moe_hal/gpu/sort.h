// Block alignment: a stable counting sort of the routes by expert, with each expert's run padded to whole blocks.
//
// Each block owns a chunk of consecutive routes. In a first launch it counts them by expert. In a second it adds up the
// counts of all chunks, which tells it where its own routes of each expert begin, and places them kThreads at a time: a
// route goes after the earlier ones of its expert in that tile. Atomics only ever count, so no order is left to a race.
// A short input is one chunk, and both steps share one launch.
#pragma once

#include "moe_hal/gpu/block.h"

namespace moe::gpu {

// A route's local expert, or kNoExpert.
template <class Block>
MOE_DEVICE int32_t checked_expert(const Block& block, const SortRoutesArgs& args, int64_t route) {
  const int64_t expert = local_expert(args.ids, args.expert_map, args.offsets.size[0], route);
  if (expert == kBadExpert) block.reject();
  return static_cast<int32_t>(greater(expert, kNoExpert));
}

class RouteSort {
 public:
  static constexpr int64_t kMostRoutesInOneLaunch = 1024;
  static constexpr int kSharedCursors = 4096;

  struct Shared {
    alignas(16) int32_t tile[kThreads];
    int32_t cursors[kSharedCursors];
    Scan scan;
  };

  RouteSort(const SortRoutesArgs& args, Scratch& scratch)
      : args_(args), routes_(args.ids.count()), experts_(args.offsets.size[0]), chunk_routes_(routes_) {
    if (routes_ > kMostRoutesInOneLaunch) {
      const int64_t most = greater(kFewestChunks, lesser(kMostChunks, kMostCounts / greater<int64_t>(experts_, 1)));
      chunk_routes_ = round_up(ceil_div(routes_, most), kThreads);
      chunks_ = ceil_div(routes_, chunk_routes_);
      counts_ = scratch.take<int32_t>(chunks_ * experts_);
    }
    if (experts_ > kSharedCursors) spill_ = scratch.take<int32_t>(chunks_ * experts_);
  }

  template <class Device>
  void run(Device& device) {
    counting_ = true;
    placing_ = chunks_ == 1;
    device.run(chunks_, *this);
    if (placing_) return;
    counting_ = false;
    placing_ = true;
    device.run(chunks_, *this);
  }

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    int32_t* const cursors = spill_ ? spill_ + block.index() * experts_ : shared.cursors;
    const int64_t first = block.index() * chunk_routes_, end = lesser(first + chunk_routes_, routes_);
    if (counting_) {
      fill(block, args_.order, static_cast<int32_t>(routes_));
      fill(block, args_.block_experts, kNoExpert);
      count(block, first, end, cursors);
    }
    if (placing_) {
      start_cursors(block, shared, cursors);
      for (int64_t tile = first; tile < end; tile += kThreads) place(block, shared, tile, end, cursors);
    }
  }

 private:
  // Every block reads every chunk's counts, so more experts mean fewer chunks.
  static constexpr int64_t kFewestChunks = 16, kMostChunks = 128, kMostCounts = 1 << 15;

  template <class Block>
  MOE_DEVICE void fill(const Block& block, const Tensor& tensor, int32_t value) const {
    for (int64_t i = block.index() * kThreads + block.thread(); i < tensor.size[0]; i += chunks_ * kThreads) {
      tensor.as<int32_t>()[i] = value;
    }
  }

  template <class Block>
  MOE_DEVICE void count(const Block& block, int64_t first, int64_t end, int32_t* cursors) const {
    for (int64_t e = block.thread(); e < experts_; e += kThreads) cursors[e] = 0;
    block.sync();
    for (int64_t route = first + block.thread(); route < end; route += kThreads) {
      if (const int32_t expert = checked_expert(block, args_, route); expert >= 0) block.add(cursors + expert, 1);
    }
    block.sync();
    if (placing_) return;
    for (int64_t e = block.thread(); e < experts_; e += kThreads) counts_[block.index() * experts_ + e] = cursors[e];
  }

  template <class Block>
  MOE_DEVICE void start_cursors(const Block& block, Shared& shared, int32_t* cursors) const {
    const uint32_t block_size = static_cast<uint32_t>(args_.block_size);
    int32_t length = 0;
    for (int64_t first = 0; first < experts_; first += kThreads) {
      const int64_t e = first + block.thread();
      int32_t total = counting_ && e < experts_ ? cursors[e] : 0, in_earlier_chunks = 0;
      for (int64_t chunk = 0; !counting_ && e < experts_ && chunk < chunks_; chunk++) {
        if (chunk == block.index()) in_earlier_chunks = total;
        total += counts_[chunk * experts_ + e];
      }
      const int32_t padded = (total + block_size - 1) / block_size * block_size;
      const Scan::Sums sums = shared.scan(block, padded);
      if (e < experts_) {
        cursors[e] = length + sums.before + in_earlier_chunks;
        if (block.index() == 0) args_.offsets.as<int32_t>()[e] = length + sums.before + padded;
      }
      length += sums.total;
    }
    if (args_.length && block.index() == 0 && block.thread() == 0) *args_.length.as<int32_t>() = length;
  }

  template <class Block>
  MOE_DEVICE void place(const Block& block, Shared& shared, int64_t tile, int64_t end, int32_t* cursors) const {
    const int64_t route = tile + block.thread();
    const int32_t expert = route < end ? checked_expert(block, args_, route) : kNoExpert;
    shared.tile[block.thread()] = expert;
    block.sync();
    int32_t slot = -1;
    if (expert >= 0) {
      slot = cursors[expert];
      for (int earlier = 0; earlier < block.thread(); earlier++) slot += shared.tile[earlier] == expert;
      args_.order.as<int32_t>()[slot] = static_cast<int32_t>(route);
      const int32_t block_size = static_cast<int32_t>(args_.block_size);
      if (args_.block_experts && slot % block_size == 0) args_.block_experts.as<int32_t>()[slot / block_size] = expert;
    }
    if (route < end) args_.slots.as<int32_t>()[route] = slot;
    block.sync();
    if (expert >= 0) block.add(cursors + expert, 1);
  }

  SortRoutesArgs args_;
  int64_t routes_, experts_, chunk_routes_, chunks_ = 1;
  int32_t* counts_ = nullptr;  // [chunks, experts]
  int32_t* spill_ = nullptr;   // The cursors, in that shape, if there are too many for shared memory.
  bool counting_ = false, placing_ = false;
};

template <class Device>
void sort_routes(const SortRoutesArgs& args, Scratch& scratch, Device& device) {
  RouteSort sort(args, scratch);
  if (!scratch.falls_short()) sort.run(device);
}

}  // namespace moe::gpu
