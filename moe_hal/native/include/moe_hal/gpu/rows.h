// Moving rows into sorted order and back. A thread takes 16 bytes of a row, and its neighbours the next ones.
#pragma once

#include "moe_hal/gpu/packed.h"
#include "moe_hal/gpu/sort.h"

namespace moe::gpu {

template <class Number>
MOE_INLINE void store_run(const Tensor& matrix, int64_t row, int64_t column, const Packed<Number>& run) {
  run.store(matrix.as<typename Number::Unit>() + row * matrix.size[1] + column, matrix.size[1] - column);
}

template <class Number>
struct GatherRows {
  using Shared = NoShared;
  GatherRowsArgs args;
  RunGrid grid;

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared&) const {
    const RunGrid::Place at = grid.place(block);
    if (!at.inside) return;
    const int32_t route = args.routes.as<int32_t>()[at.row];
    Packed<Number> run = {};
    if (route >= 0 && route < args.x.size[0] * args.top_k) {
      run = load_run<Number>(args.x, route / static_cast<int32_t>(args.top_k), at.column);
    }
    store_run(args.out, at.row, at.column, run);
  }
};

template <class Number>
struct CombineRows {
  using Shared = NoShared;
  static constexpr int kRun = kWidestRun<Number>, kInFlight = 4;
  CombineRowsArgs args;
  RunGrid grid;

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared&) const {
    const RunGrid::Place at = grid.place(block);
    if (!at.inside) return;
    const int64_t top_k = args.slots.size[1], end = (at.row + 1) * top_k;
    float sums[kRun] = {};
    for (int64_t route = at.row * top_k; route < end; route += kInFlight) {
      Packed<Number> runs[kInFlight] = {};
      float weights[kInFlight] = {};
      MOE_UNROLL
      for (int k = 0; k < kInFlight; k++) {
        const int32_t slot = route + k < end ? args.slots.as<int32_t>()[route + k] : -1;
        if (slot < -1 || slot >= args.rows.size[0]) {
          block.reject();
        } else if (slot >= 0) {
          runs[k] = load_run<Number>(args.rows, slot, at.column);
          weights[k] = args.weights ? args.weights.as<float>()[route + k] : 1.0f;
        }
      }
      MOE_UNROLL
      for (int k = 0; k < kInFlight; k++) {
        MOE_UNROLL
        for (int i = 0; i < kRun; i++) sums[i] += weights[k] * runs[k][i];
      }
    }
    store_run(args.out, at.row, at.column, Packed<Number>::encode(sums));
  }
};

constexpr int kMostRoutesInFusedPermute = 512;

// Counts, sorts and copies a few routes in one launch, with a block for each token and no step that grows with E.
//
// Every block caches all the ids. A route's slot, like an expert's offset, is the number of routes that sort before it,
// and one thread counts that. Dropped routes sort last, and their blocks write the rows of zeros.
template <class Number>
struct SmallPermute {
  struct Shared {
    alignas(16) int32_t experts[kMostRoutesInFusedPermute];
    int32_t slots[kMostRoutesInFusedPermute];
  };
  FusedPermuteArgs args;

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const SortRoutesArgs& sort = args.sort;
    const int routes = static_cast<int>(sort.ids.count()), top_k = static_cast<int>(sort.ids.size[1]);
    const int first = static_cast<int>(block.index()) * top_k;
    for (int route = block.thread(); route < routes; route += kThreads) {
      const int32_t expert = checked_expert(block, sort, route);
      shared.experts[route] = expert < 0 ? kDropped : expert;
    }
    block.sync();
    for (int route = first + block.thread(); route < first + top_k; route += kThreads) {
      const int32_t slot = shared.slots[route] = count_before(shared, routes, shared.experts[route], route);
      const bool kept = shared.experts[route] != kDropped;
      sort.order.as<int32_t>()[slot] = kept ? route : routes;
      sort.slots.as<int32_t>()[route] = kept ? slot : -1;
    }
    // From the block's far end, so that the threads which count slots do not count offsets as well.
    const int64_t tokens = sort.ids.size[0], from_end = kThreads - 1 - block.thread();
    for (int64_t e = from_end * tokens + block.index(); e < sort.offsets.size[0]; e += tokens * kThreads) {
      sort.offsets.as<int32_t>()[e] = count_before(shared, routes, static_cast<int32_t>(e), routes);
    }
    block.sync();
    constexpr int kRun = kWidestRun<Number>;
    for (int64_t column = block.thread() * kRun; column < args.x.size[1]; column += kThreads * kRun) {
      const Packed<Number> run = load_run<Number>(args.x, block.index(), column);
      for (int route = first; route < first + top_k; route++) {
        store_run(args.rows, shared.slots[route], column, shared.experts[route] == kDropped ? Packed<Number>{} : run);
      }
    }
  }

  static constexpr int32_t kDropped = INT32_MAX;

  MOE_INLINE static int32_t count_before(const Shared& shared, int routes, int32_t expert, int route) {
    int32_t count = 0;
    for (int other = 0; other < routes; other++) count += shared.experts[other] <= expert - (other >= route);
    return count;
  }
};

// A copy cares for an element's width alone.
template <class Use>
void with_width_of(DType dtype, Use use) {
  dtype == DType::kFloat32 ? use(Float32{}) : use(Bfloat16{});
}

template <class Device>
void gather_rows(const GatherRowsArgs& args, Scratch&, Device& device) {
  with_width_of(args.x.dtype, [&](auto number) {
    const RunGrid grid(args.out.size[0], args.out.size[1], kWidestRun<decltype(number)>);
    device.run(grid.blocks(), GatherRows<decltype(number)>{args, grid});
  });
}

template <class Device>
void combine_rows(const CombineRowsArgs& args, Scratch&, Device& device) {
  with_float_type(args.rows.dtype, [&](auto number) {
    const RunGrid grid(args.out.size[0], args.out.size[1], kWidestRun<decltype(number)>);
    device.run(grid.blocks(), CombineRows<decltype(number)>{args, grid});
  });
}

// The general way, for any number of routes.
template <class Device>
void sort_and_gather(const FusedPermuteArgs& args, Scratch& scratch, Device& device) {
  sort_routes(args.sort, scratch, device);
  if (!scratch.falls_short()) gather_rows({args.x, args.sort.order, args.rows, args.sort.ids.size[1]}, scratch, device);
}

template <class Device>
void fused_permute(const FusedPermuteArgs& args, Scratch& scratch, Device& device) {
  if (args.sort.ids.count() > kMostRoutesInFusedPermute) return sort_and_gather(args, scratch, device);
  if (scratch.falls_short()) return;
  with_width_of(args.x.dtype, [&](auto number) { device.run(args.x.size[0], SmallPermute<decltype(number)>{args}); });
}

}  // namespace moe::gpu
