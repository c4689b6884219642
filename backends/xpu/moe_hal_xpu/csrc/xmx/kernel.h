// The grouped GEMM on the XMX units, for bf16 and fp16.
//
// Each sub-group loads its operands straight into registers, by block messages, and keeps its patch of sums there. The
// sub-groups that need the same rows or columns meet in the L1 cache: they take turns to prefetch them, and a split
// barrier keeps them in step. Local memory serves only the epilogue.
//
// Where tiles are few, several sub-groups take alternate steps of one patch's depth. Their sums are added in a fixed
// order.
#pragma once

#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "moe_hal/gpu/epilogue.h"
#include "xmx/operands.h"
#include "xmx/tilings.h"

namespace moe::xpu::xmx {

// How many steps a prefetch runs ahead of its load.
constexpr int kPrefetchSteps = 3;

// A sub-group's place in its work-group.
struct Seat {
  int split, across, down;

  MOE_INLINE Seat(const Block& block, const Tiling& tiling) {
    const int index = block.sub_group_index(), patch = index >> sycl::ctz(tiling.splits);
    split = index & (tiling.splits - 1);
    across = patch & (tiling.across - 1);
    down = patch >> sycl::ctz(tiling.across);
  }
};

// Some rows of a tile. Their height is 0 or less if it has none of them.
MOE_INLINE Tile rows_of(Tile tile, int first, int count) {
  tile.first += first;
  tile.out_row += first;
  tile.height = lesser(tile.height - first, count);
  return tile;
}

// `kRowsLie` along the depth in a product, and across it in a weight gradient.
template <class Element, int kHeight, Lies kRowsLie, class Columns, class Schedule>
struct XmxGemm {
  static constexpr int kBands = kHeight / kSide;
  static constexpr bool kTransposed = Columns::kFrom == Side::kLeft;
  static constexpr Side kRowsFrom = kTransposed ? Side::kRight : Side::kLeft;
  // By band of 16 rows, by place, and by half of the left operand.
  using Sums = Floats[kBands][2][2];

  struct alignas(64) Shared {
    float bands[most_sub_groups(kHeight)][kSide][kPatchWidth];
  };

  Element element;
  Tiling tiling;
  Schedule schedule;
  Surface rows;
  Stack stack;
  Columns columns;
  Surface out;  // Has no base unless the sums need only be rounded and stored.
  Epilogue<Math> epilogue;

  MOE_INLINE void operator()(const Block& block, Shared& shared) const {
    const Tile tile = schedule.tile(block);
    if (tile.height == 0) return;
    const Seat seat(block, tiling);
    Tile patch = rows_of(tile, seat.down * kHeight, kHeight);
    patch.strip = tile.strip * tiling.across + seat.across;

    Sums sums = {};
    accumulate(block, seat, tile, patch, sums);
    if (!kTransposed && out.base) return store(block, patch, sums);
    MOE_KEEP_LOOP
    for (int band = 0; band < kBands && band * kSide < tile.height; band++) {
      share(block, sums, 1 << band, shared.bands[block.sub_group_index()]);
      block.sync_local();
      finish(block, seat, rows_of(patch, band * kSide, kSide), shared);
      block.sync_local();
    }
  }

  MOE_XMX_CALL void accumulate(const Block& block, const Seat& seat, const Tile& tile, const Tile& patch,
                               Sums& sums) const {
    // With a gate, one place is the gate's and the other the up projection's. A place past the end is not stored.
    const ColumnPlaces places = {epilogue.column(kPatchWidth, patch.strip, 0),
                                 greater(epilogue.column(kPatchWidth, patch.strip, kSide), 0)};
    if (patch.height <= 0 || places[0] < 0 || patch.depth_begin == patch.depth_end) return;
    // At a ragged edge some sub-groups have just left, so the others can neither wait for them nor count on their
    // turns.
    const bool all_down = tile.height > tiling.height() - kHeight;
    const bool all_across = epilogue.column(kPatchWidth, patch.strip | (tiling.across - 1), 0) >= 0;
    const bool in_step = kHeight == kTallPatch && all_down && all_across;
    const int row_turns = all_across ? tiling.across - 1 : 0, column_turns = all_down ? tiling.down - 1 : 0;

    // Cut short, the surfaces give zeros in place of the next expert's rows.
    Surface our_rows = rows, our_columns = stack[patch.expert];
    our_rows.height = kRowsLie == Lies::kAlong ? patch.first + patch.height : patch.depth_end;
    if (kRowsLie == Lies::kAcross) our_columns.height = patch.depth_end;
    auto cursor = columns.open(block, our_columns, patch.expert, places);

    const int32_t stride = tiling.splits * Columns::kDepth,
                  first_depth = patch.depth_begin + seat.split * Columns::kDepth;
    const auto prefetch_step = [&](int32_t step) __attribute__((always_inline)) {
      const int32_t depth = first_depth + step * stride;
      if (depth >= patch.depth_end) return;
      if (((step ^ seat.across) & row_turns) == 0) prefetch_rows(block, our_rows, patch.first, depth);
      if (((step ^ seat.down) & column_turns) == 0) prefetch_columns(block, our_columns, places, depth);
    };
    MOE_KEEP_LOOP
    for (int32_t step = 1; step < kPrefetchSteps; step++) prefetch_step(step);
    // All take as many steps. One that lies past the end adds zeros.
    MOE_KEEP_LOOP
    for (int32_t step = 0; patch.depth_begin + step * stride < patch.depth_end; step++) {
      if (in_step) arrive();
      prefetch_step(step + kPrefetchSteps);
      const int32_t depth = first_depth + step * stride;
      columns.fetch(block, cursor, places, depth);
      MOE_XMX_UNROLL
      for (int slice = 0; slice < Columns::kDepth / kSliceDepth; slice++) {
        Slice<2> decoded;
        columns.decode(block, element, cursor, places, depth, slice, decoded);
        add_slice(block, our_rows, patch.first, depth + slice * kSliceDepth, decoded, sums);
      }
      if (in_step) wait();
    }
  }

  MOE_INLINE static void prefetch_rows(const Block& block, const Surface& from, int32_t first, int32_t depth) {
    MOE_XMX_UNROLL
    for (int row = 0; row < kHeight; row += kRowsLie == Lies::kAlong ? kSide : 2 * kSide) {
      prefetch_places<16, kRowsLie, Columns::kDepth>(block, from, first + row, depth);
    }
  }

  MOE_INLINE static void prefetch_columns(const Block& block, const Surface& from, const ColumnPlaces& places,
                                          int32_t depth) {
    MOE_XMX_UNROLL
    for (int i = 0; i < 2; i++)
      prefetch_places<Columns::kBits, Columns::kLies, Columns::kDepth>(block, from, places[i], depth);
  }

  // The rows come two bands at a time, which is the most that one message brings.
  MOE_INLINE void add_slice(const Block& block, const Surface& from, int32_t first, int32_t depth,
                            const Slice<2>& decoded, Sums& sums) const {
    constexpr int kCount = lesser(kBands, 2);
    MOE_XMX_UNROLL
    for (int band = 0; band < kBands; band += kCount) {
      const int32_t places[2] = {first + band * kSide, first + (band + 1) * kSide};
      Slice<kCount> loaded;
      load_slice<kRowsLie, kRowsFrom>(block, from, places, depth, loaded);
      MOE_XMX_UNROLL
      for (int i = 0; i < 4 * kCount; i++) {
        // Instructions that share their right operand run back to back.
        const int half = i / (2 * kCount), within = i % (2 * kCount);
        const int r = kTransposed ? within / 2 : within % kCount, c = kTransposed ? within % 2 : within / kCount;
        const Fragment& left = kTransposed ? decoded[half][c] : loaded[half][r];
        const Fragment& right = kTransposed ? loaded[half][r] : decoded[half][c];
        MOE_XMX_UNROLL
        for (int part = 0; part < 2; part++) dpas(block, element, left, part, right, sums[band + r][c][part]);
      }
    }
  }

  MOE_INLINE void store(const Block& block, const Tile& patch, const Sums& sums) const {
    if (patch.height <= 0) return;
    const int32_t first = static_cast<int32_t>(patch.out_row);
    const Surface to = {out.base, out.width, first + patch.height, out.pitch};
    MOE_XMX_UNROLL
    for (int i = 0; i < 4 * kBands; i++) {
      const int band = i / 4, half = i / 2 % 2, c = i % 2;
      Shorts bits;
      MOE_XMX_UNROLL
      for (int row = 0; row < 8; row++) bits[row] = rounded(element, sums[band][c][half][row]);
      store_columns(block, to, 2 * (patch.strip * kPatchWidth + c * kSide), first + band * kSide + half * 8, bits);
    }
  }

  // The band comes at run time, so that the epilogue's code appears once. It comes as a bit, since the compiler would
  // turn a comparison into an index, and move the sums out of their registers.
  MOE_INLINE static void share(const Block& block, const Sums& sums, int band_bit, float (&to)[kSide][kPatchWidth]) {
    MOE_XMX_UNROLL
    for (int band = 0; band < kBands; band++) {
      if (!(band_bit >> band & 1)) continue;
      MOE_XMX_UNROLL
      for (int i = 0; i < 2 * kSide; i++) {
        const int c = i / kSide, left = i % kSide, right = block.lane();
        (kTransposed ? to[right][c * kSide + left] : to[left][c * kSide + right]) = sums[band][c][left / 8][left % 8];
      }
    }
  }

  // The sub-groups that shared a patch's depth now share its rows.
  MOE_INLINE void finish(const Block& block, const Seat& seat, const Tile& band, const Shared& shared) const {
    const auto* const parts = shared.bands + (block.sub_group_index() - seat.split);
    const auto sum_at = [&](int row, int place) {
      float sum = parts[0][row][place];
      MOE_KEEP_LOOP
      for (int split = 1; split < tiling.splits; split++) sum += parts[split][row][place];
      return sum;
    };
    MOE_KEEP_LOOP
    for (int unit = block.lane(); unit < epilogue.units_in(kPatchWidth); unit += kLanes) {
      epilogue.finish_unit(kPatchWidth, band, unit, seat.split, tiling.splits, sum_at);
    }
  }
};

// As `Entry`, but for a work-group of any size, and with the large register file.
template <class Kernel>
struct LargeEntry {
  Kernel kernel;
  int64_t first;
  int32_t* rejected;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const {
    namespace experimental = sycl::ext::oneapi::experimental;
    return experimental::properties{
#ifndef MOE_XMX_MODELLED  // Only a card has this choice.
        sycl::ext::intel::experimental::grf_size<256>,
#endif
        experimental::sub_group_size<kLanes>, experimental::device_has<sycl::aspect::fp16>};
  }

  void operator()(sycl::nd_item<1> item) const { enter(*this, item); }
};

}  // namespace moe::xpu::xmx
