// The two passes of a stable counting sort of routes by local expert. It is too little work to share among threads.
#pragma once

#include "threads.h"

namespace moe::cpu {

struct RouteSort {
  const Tensor& ids;
  const Tensor& expert_map;
  int64_t experts;

  // Counts each expert's routes. False means that an id or a map entry is out of range.
  bool count(Range routes, int32_t* counts) const {
    std::fill_n(counts, experts, 0);
    bool valid = true;
    for_routes(routes, [&](int64_t, int64_t expert) {
      if (expert >= 0) counts[expert]++;
      valid &= expert != kBadExpert;
    });
    return valid;
  }

  // Replaces counts with where each expert's run starts, when runs are padded to whole blocks. Returns the last end.
  int32_t to_starts(int32_t* counts, int64_t block_size) const {
    int64_t end = 0;
    for (int64_t e = 0; e < experts; e++) {
      const int64_t count = counts[e];
      counts[e] = static_cast<int32_t>(end);
      end += block_size == 1 ? count : round_up(count, block_size);
    }
    return static_cast<int32_t>(end);
  }

  // Puts each route at its expert's cursor, which it advances. `slots` may be null.
  void place(Range routes, int32_t* cursors, int32_t* order, int32_t* slots) const {
    for_routes(routes, [=](int64_t route, int64_t expert) {
      const int32_t slot = expert < 0 ? -1 : cursors[expert]++;
      if (slot >= 0) order[slot] = static_cast<int32_t>(route);
      if (slots) slots[route] = slot;
    });
  }

  // Calls body(route, local expert). It works on copies, which the body's stores cannot force it to read again.
  template <class Body>
  MOE_INLINE void for_routes(Range routes, Body body) const {
    const Tensor own_ids = ids, own_map = expert_map;
    const int64_t limit = experts;
    const auto loop = [&](const Tensor& some_ids, const Tensor& some_map) __attribute__((always_inline)) {
      for (int64_t route = routes.begin; route < routes.end; route++) {
        body(route, local_expert(some_ids, some_map, limit, route));
      }
    };
    // The usual case gets a loop with no test of the type or the map.
    if (own_ids.dtype == DType::kInt32 && !own_map) return loop(own_ids, {});
    loop(own_ids, own_map);
  }
};

}  // namespace moe::cpu
