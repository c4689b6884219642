// Top-k selection and fused routing. A team of threads takes a token, in a number of barriers that K does not change.
//
// Each thread finds the best of its own keys. The K-th best of those is a floor under the K best of all, and usually
// few more than K keys reach it. Each of these counts the others that beat it, and that count is its slot.
#pragma once

#include "moe_hal/activations.h"
#include "moe_hal/gpu/block.h"

namespace moe::gpu {

// Integers that order as their floats do, with NaN highest and room below every value.
constexpr int32_t kBarredKey = INT32_MIN;

MOE_INLINE int32_t flip_negative(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }
MOE_INLINE float value_of(int32_t key) { return bit_cast<float>(flip_negative(key)); }
MOE_INLINE int32_t key_of(float value) {
  if (value != value) return INT32_MAX;
  return value == 0.0f ? 0 : flip_negative(bit_cast<int32_t>(value));
}

// A key with its place, so that no two are equal and the lower place wins a tie.
MOE_INLINE int64_t merit_of(int32_t key, int32_t place) { return key * (int64_t{1} << 32) + (INT32_MAX - place); }
constexpr int64_t kNoMerit = INT64_MIN;

// How rows are shared among teams, and the search itself. A row's bits depend on its width and on K alone.
class Ranking {
 public:
  static constexpr int kKeysPerThread = 8;
  static constexpr int kSharedKeys = kKeysPerThread * kThreads;
  static constexpr int kMostTeams = kThreads / 2;

  struct Shared {
    int32_t keys[kSharedKeys], places[kSharedKeys];
    int64_t bests[kThreads], floors[kMostTeams];
    int32_t found[kMostTeams];
  };

  // One thread's view of its team's row. Teams past the last row only keep the barriers company.
  struct Row {
    int64_t index;
    int32_t width, lane, step;
    int32_t *keys, *places;

    MOE_INLINE int64_t merit(int32_t place) const { return merit_of(keys[place], place); }
  };

  Ranking(const Tensor& values, int64_t top_k, Scratch& scratch)
      : teams_(greater(2 * top_k, ceil_div(values.size[1], kKeysPerThread))),
        rows_(values.size[0]),
        blocks_(ceil_div(rows_, teams_.count())),
        width_(static_cast<int32_t>(values.size[1])),
        top_k_(static_cast<int32_t>(top_k)) {
    if (width_ <= kSharedKeys) return;
    blocks_ = lesser(blocks_, kMostSpillingBlocks);
    spill_ = scratch.take<int32_t>(2 * blocks_ * width_);
  }

  int64_t blocks() const { return blocks_; }
  MOE_INLINE const Teams& teams() const { return teams_; }

  template <class Block, class Use>
  MOE_DEVICE void for_rows(const Block& block, Shared& shared, Use use) const {
    const int team = teams_.team(block.thread());
    int32_t* const keys = spill_ ? spill_ + 2 * block.index() * width_ : shared.keys + team * width_;
    int32_t* const places = spill_ ? keys + width_ : shared.places + team * width_;
    for (int64_t first = block.index() * teams_.count(); first < rows_; first += blocks_ * teams_.count()) {
      use(Row{first + team, first + team < rows_ ? width_ : 0, teams_.lane(block.thread()), teams_.size(), keys,
              places});
    }
  }

  // Writes the places of the K best keys to `out`, ending on a barrier. A thread first reads only its own keys.
  template <class Block>
  MOE_DEVICE void select(const Block& block, Shared& shared, const Row& row, int32_t* out) const {
    const int team = teams_.team(block.thread());
    const int64_t floor = find_floor(block, shared, row);
    for (int32_t place = row.lane; place < row.width; place += row.step) {
      if (row.merit(place) >= floor) row.places[block.add(&shared.found[team], 1)] = place;
    }
    block.sync();
    const int32_t found = shared.found[team];
    for (int32_t i = row.lane; i < found; i += row.step) {
      const int64_t mine = row.merit(row.places[i]);
      int32_t slot = 0;
      for (int32_t other = 0; other < found; other++) slot += row.merit(row.places[other]) > mine;
      if (slot < top_k_) out[slot] = row.places[i];
    }
    block.sync();
  }

 private:
  // Wider rows keep their keys in scratch, so a bounded number of blocks take turns at them.
  static constexpr int64_t kMostSpillingBlocks = 512;

  template <class Block>
  MOE_DEVICE int64_t find_floor(const Block& block, Shared& shared, const Row& row) const {
    const int team = teams_.team(block.thread());
    int64_t* const bests = shared.bests + team * row.step;
    int64_t best = kNoMerit;
    for (int32_t place = row.lane; place < row.width; place += row.step) best = greater(best, row.merit(place));
    bests[row.lane] = best;
    if (row.lane == 0) {
      shared.floors[team] = kNoMerit;
      shared.found[team] = 0;
    }
    block.sync();
    if (best != kNoMerit) {
      int32_t better = 0;
      for (int32_t other = 0; other < row.step; other++) better += bests[other] > best;
      if (better == top_k_ - 1) shared.floors[team] = best;
    }
    block.sync();
    return shared.floors[team];
  }

  Teams teams_;
  int64_t rows_, blocks_;
  int32_t width_, top_k_;
  int32_t* spill_ = nullptr;
};

struct SelectTopk {
  using Shared = Ranking::Shared;
  Tensor values, out;
  Ranking ranking;

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    ranking.for_rows(block, shared, [&](const Ranking::Row& row) {
      for (int32_t place = row.lane; place < row.width; place += row.step) {
        row.keys[place] = key_of(values.as<float>()[offset_of(values, row.index, place)]);
      }
      ranking.select(block, shared, row, out.as<int32_t>() + row.index * out.size[1]);
    });
  }
};

template <class Math>
class FusedRoute {
 public:
  struct Shared {
    Ranking::Shared ranking;
    float partial[kThreads];
  };

  FusedRoute(const FusedRouteArgs& args, const Ranking& ranking)
      : logits_(args.logits),
        replay_(args.replay),
        ranking_(ranking),
        bias_(args.bias.as<float>()),
        mask_(args.mask.as<uint8_t>()),
        weights_(args.weights.as<float>()),
        ids_(args.ids.as<int32_t>()),
        score_(args.score),
        renormalize_(args.renormalize),
        scale_(static_cast<float>(args.scale)),
        top_k_(static_cast<int32_t>(args.ids.size[1])),
        groups_(static_cast<int32_t>(args.group_count)),
        group_keep_(static_cast<int32_t>(args.group_keep)),
        group_best_(static_cast<int32_t>(args.group_best)) {}

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    ranking_.for_rows(block, shared.ranking, [&](const Row& row) {
      fetch(row);
      const Softmax softmax = score_ == Score::kSoftmax ? measure(block, shared, row) : Softmax{};
      for (int32_t e = row.lane; e < row.width; e += row.step) {
        row.keys[e] = key_of(score(bit_cast<float>(row.keys[e]), softmax) + bit_cast<float>(row.places[e]));
      }
      if (groups_) bar_worst_groups(block, row);
      ranking_.select(block, shared.ranking, row, ids_ + row.index * top_k_);
      if (replay_) replay(block, shared, row);
      weigh(block, shared, row, softmax);
    });
  }

 private:
  using Row = Ranking::Row;
  static constexpr float kRenormalizeEpsilon = 1e-20f;
  static constexpr float kSoftplusLinearAbove = 20.0f;
  static constexpr float kSoftplusTail = -80.0f;  // Below it softplus is exp, which underflows long before its root.

  struct Softmax {
    float highest, sum;
  };

  MOE_DEVICE float logit(const Row& row, int32_t e) const {
    return load_float(logits_, offset_of(logits_, row.index, e));
  }
  MOE_DEVICE int32_t slots_of(const Row& row) const { return row.width ? top_k_ : 0; }

  // Leaves the logits among the keys and the bias among the places. A thread's loads all start before it waits for one.
  MOE_DEVICE void fetch(const Row& row) const {
    constexpr int kBatch = Ranking::kKeysPerThread;
    for (int32_t first = row.lane; first < row.width; first += kBatch * row.step) {
      uint32_t logits[kBatch];
      float biases[kBatch];
      MOE_UNROLL
      for (int i = 0; i < kBatch; i++) {
        const int32_t e = lesser(first + i * row.step, row.width - 1);
        logits[i] = load_float_bits(logits_, offset_of(logits_, row.index, e));
        biases[i] = bias_ ? bias_[e] : 0.0f;
      }
      MOE_UNROLL
      for (int i = 0; i < kBatch; i++) {
        const int32_t e = first + i * row.step;
        if (e >= row.width) continue;
        row.keys[e] = bit_cast<int32_t>(decode_float(logits_.dtype, logits[i]));
        row.places[e] = bit_cast<int32_t>(biases[i]);
      }
    }
  }

  MOE_DEVICE float score(float x, Softmax softmax) const {
    if (score_ == Score::kSoftmax) return Math::exp(x - softmax.highest) / softmax.sum;
    if (score_ == Score::kSigmoid) return Activations<Math>::sigmoid(x);
    if (x < kSoftplusTail) return Math::exp(0.5f * x);
    return Math::sqrt(x > kSoftplusLinearAbove ? x : Math::log1p(Math::exp(x)));
  }

  template <class Block>
  MOE_DEVICE Softmax measure(const Block& block, Shared& shared, const Row& row) const {
    float highest = -bit_cast<float>(kInfinityBits), sum = 0;
    for (int32_t e = row.lane; e < row.width; e += row.step) highest = greater(highest, bit_cast<float>(row.keys[e]));
    highest = ranking_.teams().reduce(block, shared.partial, highest, [](float a, float b) { return greater(a, b); });
    for (int32_t e = row.lane; e < row.width; e += row.step) sum += Math::exp(bit_cast<float>(row.keys[e]) - highest);
    return {highest, ranking_.teams().sum(block, shared.partial, sum)};
  }

  // The groups' keys borrow the array of places.
  template <class Block>
  MOE_DEVICE void bar_worst_groups(const Block& block, const Row& row) const {
    const int32_t groups = row.width ? groups_ : 0, size = row.width / groups_;
    block.sync();
    for (int32_t group = row.lane; group < groups; group += row.step) {
      row.places[group] = key_of(sum_of_best(row, group, size));
    }
    block.sync();
    for (int32_t group = row.lane; group < groups; group += row.step) {
      const int64_t mine = merit_of(row.places[group], group);
      int32_t better = 0;
      for (int32_t other = 0; other < groups; other++) better += merit_of(row.places[other], other) > mine;
      for (int32_t i = 0; better >= group_keep_ && i < size; i++) row.keys[group * size + i] = kBarredKey;
    }
    block.sync();
  }

  MOE_DEVICE float sum_of_best(const Row& row, int32_t group, int32_t size) const {
    float sum = 0;
    int64_t last = INT64_MAX;
    for (int32_t taken = 0; taken < group_best_; taken++) {
      int64_t best = kNoMerit;
      for (int32_t e = group * size; e < (group + 1) * size; e++) {
        if (const int64_t merit = row.merit(e); merit < last) best = greater(best, merit);
      }
      sum += value_of(static_cast<int32_t>(best >> 32));
      last = best;
    }
    return sum;
  }

  template <class Block>
  MOE_DEVICE void replay(const Block& block, Shared& shared, const Row& row) const {
    const int64_t first = row.index * top_k_;
    float recorded = 0;
    for (int32_t k = row.lane; k < slots_of(row); k += row.step) {
      const int64_t id = local_expert(replay_, {}, row.width, first + k);
      if (id == kBadExpert) block.reject();
      recorded += id >= 0;
    }
    if (ranking_.teams().sum(block, shared.partial, recorded) == 0) return;
    for (int32_t k = row.lane; k < slots_of(row); k += row.step) {
      ids_[first + k] = static_cast<int32_t>(greater(local_expert(replay_, {}, row.width, first + k), kNoExpert));
    }
  }

  template <class Block>
  MOE_DEVICE void weigh(const Block& block, Shared& shared, const Row& row, Softmax softmax) const {
    int32_t* const ids = ids_ + row.index * top_k_;
    float* const weights = weights_ + row.index * top_k_;
    float sum = 0;
    for (int32_t k = row.lane; k < slots_of(row); k += row.step) {
      if (mask_ && !mask_[row.index]) ids[k] = kNoExpert;
      sum += weights[k] = ids[k] < 0 ? 0.0f : score(logit(row, ids[k]), softmax);
    }
    const float divisor = renormalize_ ? ranking_.teams().sum(block, shared.partial, sum) + kRenormalizeEpsilon : 1.0f;
    for (int32_t k = row.lane; k < slots_of(row); k += row.step) {
      if (ids[k] >= 0) weights[k] = weights[k] / divisor * scale_;
    }
  }

  Tensor logits_, replay_;
  Ranking ranking_;
  const float* bias_;
  const uint8_t* mask_;
  float* weights_;
  int32_t* ids_;
  Score score_;
  bool renormalize_;
  float scale_;
  int32_t top_k_, groups_, group_keep_, group_best_;
};

template <class Device>
void select_topk(const SelectTopkArgs& args, Scratch& scratch, Device& device) {
  const Ranking ranking(args.values, args.out.size[1], scratch);
  if (!scratch.falls_short()) device.run(ranking.blocks(), SelectTopk{args.values, args.out, ranking});
}

template <class Device>
void fused_route(const FusedRouteArgs& args, Scratch& scratch, Device& device) {
  const Ranking ranking(args.logits, args.ids.size[1], scratch);
  if (!scratch.falls_short()) device.run(ranking.blocks(), FusedRoute<typename Device::Math>(args, ranking));
}

}  // namespace moe::gpu
