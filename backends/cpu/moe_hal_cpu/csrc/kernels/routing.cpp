// Top-k selection and fused routing. Threads share the tokens, and a token's scores never leave the L1 cache.
//
// Values are ranked by integer keys, which put NaN highest and leave one key below every value to mean "taken".

#include <climits>
#include <cmath>

#include "simd/line.h"
#include "simd/math.h"
#include "threads.h"

namespace moe::cpu {
namespace {

constexpr int32_t kTaken = INT32_MIN;
constexpr float kRenormalizeEpsilon = 1e-20f;
// Scoring and ranking cost about this many simple operations for each expert.
constexpr int kOperationsPerScore = 8;

// Flips a negative float's magnitude bits, so that integers order as floats do. It is its own inverse.
MOE_INLINE Ints flip_negatives(Ints bits) { return bits ^ (bits >> 31 & INT32_MAX); }
MOE_INLINE float value_of(int32_t key) { return Floats(flip_negatives(Ints{} + key))[0]; }

MOE_INLINE Ints keys_of(Floats values) {
  // Adding zero turns -0 into 0, with which it ties.
  return values == values ? flip_negatives(Ints(values + 0.0f)) : Ints{} + INT32_MAX;
}

// Far below 0 softplus is exp, which underflows long before its root does. There the root is softplus(x / 2).
MOE_INLINE Floats root_of_softplus(Floats x) {
  constexpr float kTail = -80.0f;
  const Floats softplus = VectorMath::softplus(x < kTail ? 0.5f * x : x);
  return x < kTail ? softplus : sqrt(softplus);
}

struct Choice {
  int32_t place, key;
};

// Finds the highest of `count` keys, the first on a tie, and marks it taken. It reads whole vectors.
MOE_INLINE Choice take_best(int32_t* keys, int64_t count) {
  Ints best = Ints{} + kTaken, places = {}, numbers = lane_numbers();
  for_vectors(count, [&](int64_t index, int lanes) __attribute__((always_inline)) {
    const Ints found = lane_numbers() < lanes ? load<Ints>(keys + index) : Ints{} + kTaken;
    // Places only rise, so a mask and a maximum do the work of a slower blend.
    places = larger(places, (found > best) & numbers);
    best = larger(best, Ints(opaque(Words(found))));
    numbers += kLanes;
  });
  const int32_t key = largest(best), place = -largest(best == key ? -places : Ints{} + kTaken);
  // Rewriting the whole vector lets the next search load it without waiting for a narrow store to land.
  int32_t* const vector = keys + (place & -kLanes);
  store(vector, lane_numbers() == (place & (kLanes - 1)) ? Ints{} + kTaken : load<Ints>(vector));
  return {place, key};
}

// One thread's arrays, each with a vector of room past its last expert.
class Router {
 public:
  static constexpr int kArrays = 4;
  static int64_t array_size(int64_t experts) { return round_up(experts, kLanes) + kLanes; }

  Router(const FusedRouteArgs& args, int32_t* memory)
      : args_(args),
        experts_(args.logits.size[1]),
        top_k_(args.ids.size[1]),
        keys_(memory),
        one_group_(memory + array_size(experts_)),
        group_keys_(memory + 2 * array_size(experts_)),
        scores_(reinterpret_cast<float*>(memory + 3 * array_size(experts_))) {}

  void route(int64_t token) {
    int32_t* const ids = args_.ids.as<int32_t>() + token * top_k_;
    float* const weights = args_.weights.as<float>() + token * top_k_;
    if (args_.mask && !args_.mask.as<uint8_t>()[token]) {
      std::fill_n(ids, top_k_, -1);
      std::fill_n(weights, top_k_, 0.0f);
      return;
    }
    score(Line::row_of(args_.logits, token));
    if (!replay(token, ids)) choose(ids);
    weigh(ids, weights);
  }

 private:
  void score(Line logits) {
    if (args_.score == Score::kSoftmax) return softmax(logits);
    for_vectors(experts_, [&](int64_t index, int count) {
      const Floats x = logits.read(index, count);
      store(scores_ + index, args_.score == Score::kSigmoid ? VectorActivations::sigmoid(x) : root_of_softplus(x));
    });
  }

  void softmax(Line logits) {
    Floats highest = splat(-INFINITY), sum = {};
    for_vectors(experts_, [&](int64_t index, int count) __attribute__((always_inline)) {
      const Floats x = lane_numbers() < count ? logits.read(index, count) : splat(-INFINITY);
      highest = x > highest ? x : highest;
      store(scores_ + index, x);
    });
    const float shift = value_of(largest(keys_of(highest)));
    for (int64_t index = 0; index < experts_; index += kLanes) {
      const Floats power = VectorMath::exp(load<Floats>(scores_ + index) - shift);
      sum += power;
      store(scores_ + index, power);
    }
    const float total = sum_lanes(sum);
    for (int64_t index = 0; index < experts_; index += kLanes)
      store(scores_ + index, load<Floats>(scores_ + index) / total);
  }

  // False if the token has no recorded route.
  bool replay(int64_t token, int32_t* ids) const {
    if (!args_.replay) return false;
    for (int64_t k = 0; k < top_k_; k++) ids[k] = static_cast<int32_t>(args_.replay.id(token * top_k_ + k));
    return std::any_of(ids, ids + top_k_, [](int32_t id) { return id >= 0; });
  }

  void choose(int32_t* ids) {
    const Line bias = Line::of_floats(args_.bias.as<float>());
    for_vectors(experts_, [&](int64_t index, int count) __attribute__((always_inline)) {
      store(keys_ + index, keys_of(load<Floats>(scores_ + index) + (args_.bias ? bias.read(index, count) : Floats{})));
    });
    if (args_.group_count) drop_worst_groups();
    for (int64_t k = 0; k < top_k_; k++) ids[k] = take_best(keys_, experts_).place;
  }

  void drop_worst_groups() {
    const int64_t groups = args_.group_count, size = experts_ / groups;
    for (int64_t group = 0; group < groups; group++) {
      for (int64_t i = 0; i < size; i += kLanes) store(one_group_ + i, load<Ints>(keys_ + group * size + i));
      float sum = 0;
      for (int64_t i = 0; i < args_.group_best; i++) sum += value_of(take_best(one_group_, size).key);
      group_keys_[group] = keys_of(splat(sum))[0];
    }
    for (int64_t i = 0; i < args_.group_keep; i++) take_best(group_keys_, groups);
    for (int64_t group = 0; group < groups; group++) {
      if (group_keys_[group] != kTaken) std::fill_n(keys_ + group * size, size, kTaken);
    }
  }

  void weigh(const int32_t* ids, float* weights) const {
    float sum = 0;
    for (int64_t k = 0; k < top_k_; k++) sum += ids[k] < 0 ? 0 : scores_[ids[k]];
    const float divisor = args_.renormalize ? sum + kRenormalizeEpsilon : 1, scale = static_cast<float>(args_.scale);
    for (int64_t k = 0; k < top_k_; k++) weights[k] = ids[k] < 0 ? 0 : scores_[ids[k]] / divisor * scale;
  }

  const FusedRouteArgs& args_;
  const int64_t experts_, top_k_;
  int32_t *const keys_, *const one_group_, *const group_keys_;
  float* const scores_;
};

}  // namespace

MOE_EXPORT int64_t moe_select_topk(const SelectTopkArgs* args, const Launch* launch) {
  const int64_t width = args->values.size[1], top_k = args->out.size[1];
  const int threads = team_size(*launch, 1.0 * kOperationsPerScore * args->values.count());
  Scratch scratch(*launch);
  const PerThread<int32_t> keys(scratch, threads, round_up(width, kLanes));
  if (scratch.falls_short()) return scratch.needed();

  parallel_for(threads, args->values.size[0], [&](int64_t row, int member) {
    const Line values = Line::row_of(args->values, row);
    for_vectors(width,
                [&](int64_t index, int count) { store(keys[member] + index, keys_of(values.read(index, count))); });
    for (int64_t k = 0; k < top_k; k++) args->out.as<int32_t>()[row * top_k + k] = take_best(keys[member], width).place;
  });
  return kOk;
}

MOE_EXPORT int64_t moe_fused_route(const FusedRouteArgs* args, const Launch* launch) {
  const int64_t experts = args->logits.size[1];
  const int threads = team_size(*launch, 1.0 * kOperationsPerScore * args->logits.count());
  Scratch scratch(*launch);
  const PerThread<int32_t> memory(scratch, threads, Router::kArrays * Router::array_size(experts));
  if (scratch.falls_short()) return scratch.needed();

  for (int64_t route = 0; args->replay && route < args->replay.count(); route++) {
    if (local_expert(args->replay, {}, experts, route) == kBadExpert) return kBadIndex;
  }
  parallel_for(threads, args->logits.size[0],
               [&](int64_t token, int member) { Router(*args, memory[member]).route(token); });
  return kOk;
}

}  // namespace moe::cpu
