// The tiling that the vector kernel and the XMX kernel share.
//
// A work-group computes 64 x 128 sums, and each of its 16 sub-groups a patch of 16 x 32. For each step of 32 in depth,
// every work-item fetches one run of each operand, decodes it, and puts it in a panel in local memory. The next runs
// are in flight while an `Engine` multiplies the panels. Operands may lie either way round, so the same kernel gives
// rows · Wᵀ, rows · W and the weight gradient.
#pragma once

#include "gemm/gemm.h"
#include "gemm/matrix_schedule.h"
#include "gemm/readers.h"
#include "moe_hal/gpu/frame.h"

namespace moe::xpu {

constexpr int kTileRows = 64, kTileColumns = 128, kTileDepth = 32;
constexpr int kPatchRows = 16, kPatchColumns = 32;
static_assert(kTileRows / kPatchRows * (kTileColumns / kPatchColumns) == kSubGroups);

using TileSums = float[kTileRows][kTileColumns];

// In both panels a word holds neighbours in depth, as XMX units want 16-bit numbers. Each matrix that they load is
// contiguous, so that it takes one message to local memory and not one for each row.
template <class Number>
struct Panels {
  static constexpr int kDepthWords = kTileDepth * Number::kBits / 32;
  static constexpr int kLeftWords = 8, kRightColumns = 16;
  static constexpr int kPadding = 4;  // Starts the right panel's parts in different banks.

  uint32_t left_parts[kDepthWords / kLeftWords][kTileRows][kLeftWords];
  uint32_t right_parts[kTileColumns / kRightColumns][kDepthWords * kRightColumns + kPadding];

  MOE_INLINE uint32_t& left(uint32_t row, uint32_t word) {
    return left_parts[word / kLeftWords][row][word % kLeftWords];
  }
  MOE_INLINE uint32_t& right(uint32_t column, uint32_t word) {
    return right_parts[column / kRightColumns][word * kRightColumns + column % kRightColumns];
  }
};

struct Patch {
  int row, column;

  MOE_INLINE explicit Patch(const Block& block)
      : row(block.sub_group_index() / (kTileColumns / kPatchColumns) * kPatchRows),
        column(block.sub_group_index() % (kTileColumns / kPatchColumns) * kPatchColumns) {}
};

template <class Reader>
struct Operand {
  Reader reader;
  bool along_depth;  // Its stored rows run along the depth, not across it.
};

// One work-item's share of moving an operand into a panel of `Number`s, which has `kPlaces` rows or columns.
template <class Number, class Reader, int kPlaces, bool kIsLeft>
class Stager {
 public:
  // `index_of(place)` is the operand's row or column at a place of the panel, or -1.
  template <class IndexOf>
  MOE_INLINE Stager(const Block& block, const Operand<Reader>& operand, const Tile& tile, IndexOf index_of)
      : reader_(operand.reader), along_depth_(operand.along_depth), expert_(tile.expert), end_(tile.depth_end) {
    // Lanes follow the panel's contiguous axis, so that their stores fall in different banks.
    const int runs = (along_depth_ ? kTileDepth : kPlaces) / kRun, lines = kThreads / runs, thread = block.thread();
    const bool runs_first = along_depth_ == kIsLeft;
    const int line = runs_first ? thread / runs : thread % lines, run = runs_first ? thread % runs : thread / lines;
    place_ = along_depth_ ? line : run * kRun;
    depth_ = along_depth_ ? run * kRun : line;
    column_ = index_of(place_);
    has_place_ = column_ >= 0;
    if (along_depth_ && has_place_) row_ = reader_.row(expert_, column_);
  }

  MOE_INLINE void fetch(int32_t step_begin) {
    is_live_ = has_place_ && depth_ < end_ - step_begin;
    if (!is_live_) return;
    if (along_depth_) {
      column_ = step_begin + depth_;
    } else {
      row_ = reader_.row(expert_, step_begin + depth_);
    }
    run_ = reader_.template fetch<kRun>(row_, column_);
  }

  MOE_INLINE void put(Panels<Number>& panels) const {
    const Bits bits = is_live_ ? converted() : Bits{};
    const int first_word = depth_ / Bits::kPerWord;
    uint32_t* const word = kIsLeft ? &panels.left(place_, first_word) : &panels.right(place_, first_word);
    if (along_depth_) {
      MOE_UNROLL
      for (int i = 0; i < Bits::kWords; i++) word[i * kDepthStride] = bits.words[i];
    } else {
      auto* const unit = reinterpret_cast<typename Number::Unit*>(word) + depth_ % Bits::kPerWord;
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) {
        unit[i * kPlaceStride * Bits::kPerWord] = bits.words[i / Bits::kPerWord] >> i % Bits::kPerWord * Number::kBits;
      }
    }
  }

 private:
  static constexpr int kRun = kPlaces * kTileDepth / kThreads;
  // In words. A run never leaves its part of the panel.
  static constexpr int kPlaceStride = kIsLeft ? Panels<Number>::kLeftWords : 1;
  static constexpr int kDepthStride = kIsLeft ? 1 : Panels<Number>::kRightColumns;
  using Bits = Packed<Number, kRun>;

  MOE_INLINE Bits converted() const {
    if constexpr (std::is_same_v<Reader, WeightReader<Number>>) {
      return run_.codes;
    } else {
      float values[kRun];
      reader_.template decode<kRun>(run_, row_, column_, values);
      return Bits::encode(values);
    }
  }

  const Reader& reader_;
  const bool along_depth_;
  const int32_t expert_, end_;
  int place_, depth_;
  bool has_place_, is_live_ = false;
  int32_t column_;
  typename Reader::Row row_ = {};
  typename Reader::template Run<kRun> run_ = {};
};

// An `Engine` keeps a patch's sums. It names the panels' `Number`, and the `Dense` reader of float operands.
template <class Engine, class Reader, class Schedule>
struct TiledGemm {
  using Number = typename Engine::Number;
  using Dense = typename Engine::Dense;

  union alignas(64) Shared {
    Panels<Number> panels;
    TileSums sums;
  };

  Operand<Dense> left;
  Operand<Reader> right;
  RowSources sources;
  Schedule schedule;
  Epilogue<Math> epilogue;

  MOE_INLINE void operator()(const Block& block, Shared& shared) const {
    const Tile tile = schedule.tile(block);
    if (tile.height == 0) return;
    // The tail has no sources, and with no depth it reads nothing.
    const auto row_at = [&](int place) {
      return place < tile.height && !tile.is_tail ? sources[tile.first + place] : -1;
    };
    const auto column_at = [&](int place) { return epilogue.column(kTileColumns, tile.strip, place); };
    Stager<Number, Dense, kTileRows, true> rows(block, left, tile, row_at);
    Stager<Number, Reader, kTileColumns, false> columns(block, right, tile, column_at);

    const Patch patch(block);
    const bool has_patch = patch.row < tile.height;
    Engine engine(block);
    // The first round only fetches, so that the code of a fetch appears once.
    for (int64_t next = tile.depth_begin; next < int64_t{tile.depth_end} + kTileDepth; next += kTileDepth) {
      const bool has_panels = next > tile.depth_begin;
      if (has_panels) {
        rows.put(shared.panels);
        columns.put(shared.panels);
      }
      block.sync_local();
      if (next < tile.depth_end) {
        rows.fetch(next);
        columns.fetch(next);
      }
      if (has_panels && has_patch) engine.add_product(block, shared.panels, patch);
      block.sync_local();
    }
    if (has_patch) engine.store(block, shared.sums, patch);
    block.sync_local();
    epilogue.finish(block, kTileColumns, tile, [&](int row, int place) { return shared.sums[row][place]; });
  }
};

template <class Engine>
void multiply_with(const Product& product, Device& device) {
  using Dense = typename Engine::Dense;
  using Schedule = RowSchedule<Neighbours::kShareRows>;
  const Schedule schedule(product, kTileRows, kTileColumns);
  with_reader<Dense>(product.weight, [&](auto reader) {
    using Kernel = TiledGemm<Engine, decltype(reader), Schedule>;
    const Operand<Dense> rows{Dense(as_weight(product.rows)), true};
    const Operand<decltype(reader)> weight{reader, !product.untransposed};
    device.run(schedule.blocks(), Kernel{rows, weight, sources_of(product), schedule, Epilogue<Math>(product)});
  });
}

template <class Engine>
void weight_grad_with(const GroupedWeightGradArgs& args, Device& device) {
  using Dense = typename Engine::Dense;
  using Schedule = MatrixSchedule<kTileRows>;
  const int64_t width = args.rows.size[1];
  const Epilogue<Math> epilogue(args.out, width);
  const Schedule schedule(Groups(args.offsets, args.rows.size[0]), ceil_div(width, kTileColumns), args.grad.size[1]);
  const Operand<Dense> grad{Dense(as_weight(args.grad)), false}, rows{Dense(as_weight(args.rows)), false};
  device.run(schedule.blocks(), TiledGemm<Engine, Dense, Schedule>{grad, rows, {}, schedule, epilogue});
}

}  // namespace moe::xpu
