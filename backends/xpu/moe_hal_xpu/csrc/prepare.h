// Counting, sorting and copying the rows: what comes before the experts' GEMMs.
//
// The rule goes by the number of routes, N = T·K. Up to kMostRoutesInFusedPermute, one launch does it all, with a
// work-group for each token. Above that, its N² comparisons would cost more than the general sort's launches.
#pragma once

#include "device.h"
#include "moe_hal/gpu/rows.h"

namespace moe::xpu {

// One token, with no local memory and no barrier. Every sub-group holds the K ids in its lanes' registers, and a lane
// finds a route's slot or an expert's offset by counting the ids that sort before it. All kept rows are the same row,
// so the copy needs their number alone.
template <class Number>
struct OneTokenPermute {
  using Shared = NoShared;
  static constexpr int kPerLane = 4, kMostRoutes = kPerLane * kLanes;
  static constexpr int32_t kDropped = INT32_MAX;

  FusedPermuteArgs args;

  MOE_INLINE void operator()(const Block& block, Shared&) const {
    const SortRoutesArgs& sort = args.sort;
    const int routes = sort.ids.size[1];
    int32_t experts[kPerLane], mine = kDropped;
    MOE_UNROLL
    for (int i = 0; i < kPerLane; i++) {
      const int route = i * kLanes + block.lane();
      const int32_t expert = route < routes ? checked_expert(block, sort, route) : kNoExpert;
      experts[i] = expert < 0 ? kDropped : expert;
      if (i == block.sub_group_index()) mine = experts[i];
    }

    const int me = block.sub_group_index() * kLanes + block.lane();
    const int32_t slot = count_before(block, experts, mine, me);
    if (me < routes) {
      sort.order.as<int32_t>()[slot] = mine == kDropped ? routes : me;
      sort.slots.as<int32_t>()[me] = mine == kDropped ? -1 : slot;
    }
    // Whole sub-groups stay in this loop, since their lanes read each other's registers.
    for (int64_t first = me - block.lane(); first < sort.offsets.size[0]; first += kThreads) {
      const int32_t expert = first + block.lane(), end = count_before(block, experts, expert, routes);
      if (expert < sort.offsets.size[0]) sort.offsets.as<int32_t>()[expert] = end;
    }

    const int32_t kept = count_before(block, experts, kDropped, 0);
    for (int64_t column = me * kWidestRun<Number>; column < args.x.size[1]; column += kThreads * kWidestRun<Number>) {
      const Packed<Number> run = load_run<Number>(args.x, 0, column);
      for (int row = 0; row < routes; row++) store_run(args.rows, row, column, row < kept ? run : Packed<Number>{});
    }
  }

  MOE_INLINE int32_t count_before(const Block& block, const int32_t* experts, int32_t expert, int route) const {
    const int routes = args.sort.ids.size[1];
    int32_t count = 0;
    MOE_UNROLL
    for (int i = 0; i < kPerLane; i++) {
      for (int other = i * kLanes; other < lesser(routes, (i + 1) * kLanes); other++) {
        const int32_t theirs = sycl::group_broadcast(block.sub_group(), experts[i], other % kLanes);
        count += theirs < expert || (theirs == expert && other < route);
      }
    }
    return count;
  }
};

inline bool prepares_in_one_launch(const Tensor& ids) { return ids.count() <= kMostRoutesInFusedPermute; }

inline void prepare(const FusedPermuteArgs& args, Scratch& scratch, Device& device) {
  with_width_of(args.x.dtype, [&](auto number) {
    using OneToken = OneTokenPermute<decltype(number)>;
    if (args.x.size[0] > 1 || args.sort.ids.count() > OneToken::kMostRoutes)
      return fused_permute(args, scratch, device);
    if (!scratch.falls_short()) device.run(1, OneToken{args});
  });
}

}  // namespace moe::xpu
