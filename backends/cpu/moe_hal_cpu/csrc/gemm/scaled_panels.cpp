#include "gemm/scaled_panels.h"

#include <cfloat>

#include "gemm/panels.h"
#include "gemm/summation.h"
#include "simd/interleave.h"

namespace moe::cpu {
namespace {

static_assert(kTileVectors == 4, "a lane holds four codes");
constexpr int kNvfp4Group = 16, kNarrowestIntegerGroup = 32;

// The scale of each of `columns`, from one row of the grid. `to` has room to round them up to whole vectors.
void spread_scales(const Matrix& matrix, int64_t scale_row, Range columns, float* to) {
  const int64_t size = matrix.block_columns;
  if (size == 1) {
    return for_vectors(columns.size(), [&](int64_t index, int count) {
      store(to + index, matrix.read_grid(matrix.scale, scale_row, columns.begin + index, count));
    });
  }
  for (int64_t column = columns.begin, group = column / size; column < columns.end; group++) {
    const int64_t end = std::min((group + 1) * size, columns.end);
    to = std::fill_n(to, end - column, matrix.read_grid(matrix.scale, scale_row, group, 1)[0]);
    column = end;
  }
}

// Multiplies the scales by FP8's unit, and says whether they all stayed finite.
bool fold_unit(float* scales, int64_t count) {
  Ints too_large = {};
  for (int64_t index = 0; index < count; index += kLanes) {
    const Floats folded = load<Floats>(scales + index) * Fp8::kUnit;
    store(scales + index, folded);
    too_large |= (folded > FLT_MAX) | (folded < -FLT_MAX);
  }
  return !largest(too_large & 1);
}

// Decodes transposed FP8 words. scale_of(place, v) gives vector v's scales at each place in the depth.
template <class Math, class ScaleOf>
void decode_scaled(const Words* raw, int64_t depth, ScaleOf scale_of, Words* panel, Prefetcher& prefetcher) {
  constexpr int kSteps = Fp8::kSteps / Math::kValues, kChunkDepth = kChunkSteps * Math::kValues;
  for (int64_t place = 0; place < round_up(depth, kChunkDepth); place += Fp8::kSteps, panel += kSteps * kTileVectors) {
    if (place % kChunkDepth == 0) prefetcher.tick();
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      const Words codes = opaque(*raw++);
      Floats values[Fp8::kSteps];
      unrolled<Fp8::kSteps>([&](auto i) __attribute__((always_inline)) {
        values[i] = Floats(Fp8::step<i>(codes, Floats{})) * scale_of(place + i, v);
      });
      MOE_UNROLL
      for (int step = 0; step < kSteps; step++) {
        write_step<Math, false, 1>(panel + step * kTileVectors + v,
                                   [&](int i, int) { return values[step * Math::kValues + i]; });
      }
    }
  }
}

// For a tile whose rows all share their scales. This and the next return false, with no panel, if they cannot serve.
template <class Math>
bool decode_in_one_block(const Matrix& matrix, Range tile, Range depth, Workspace& space, Prefetcher& prefetcher) {
  if (matrix.block_end(tile.begin) < tile.end) return false;
  float scales[kBlockSteps * Math::kValues] = {};
  spread_scales(matrix, matrix.scale_row(tile.begin), depth, scales);
  if (!fold_unit(scales, depth.size())) return false;
  const auto scale_of = [&](int64_t place, int) { return splat(scales[place]); };
  decode_scaled<Math>(space.spare, depth.size(), scale_of, space.panel, prefetcher);
  return true;
}

template <class Math>
bool decode_by_groups(const Matrix& matrix, Range tile, Range depth, Workspace& space, Prefetcher& prefetcher) {
  const int64_t size = matrix.block_columns;
  const Range groups{depth.begin / size, ceil_div(depth.end, size)};
  if (groups.size() >= kBatchGroups) return false;
  Floats* const scales = space.groups.scales;
  space.groups.gather(matrix, tile, groups, kTileVectors, 1);
  if (!fold_unit(reinterpret_cast<float*>(scales), groups.size() * kTileColumns)) return false;
  // Past the depth, codes are zeros, and take one more group's scales, which are too.
  std::fill_n(scales + groups.size() * kTileVectors, kTileVectors, Floats{});
  uint8_t starts[kBlockSteps * Math::kValues];
  for (int64_t group = groups.begin, first = 0; group <= groups.end; group++) {
    const int64_t end = group < groups.end ? std::min((group + 1) * size, depth.end) - depth.begin : sizeof(starts);
    std::fill(starts + first, starts + end, (group - groups.begin) * kTileVectors);
    first = end;
  }
  const auto scale_of = [&](int64_t place, int v) { return scales[starts[place] + v]; };
  decode_scaled<Math>(space.spare, depth.size(), scale_of, space.panel, prefetcher);
  return true;
}

// A tile's codes in some rows of a matrix, with the scales and zero points of their first group.
struct TileCodes {
  const char* data;
  int64_t stride, rows;
  const float *scales = nullptr, *zeros = nullptr;
};

// Each of these gives pick(values, row, v): the scales or zero points of vector v in a row of the tile.
// With kFolded, the scales have been multiplied by the decoder's unit.
struct OneGroup {
  static constexpr bool kFolded = true;

  MOE_INLINE Floats pick(const float* values, int64_t row, int) const { return splat(values[row]); }
};

template <int64_t kGroupStride>
struct TwoGroups {
  static constexpr bool kFolded = true;
  int32_t boundary;  // The first column of the second.

  MOE_INLINE Floats pick(const float* values, int64_t row, int v) const {
    return lane_numbers() * kTileVectors + v < boundary ? splat(values[row]) : splat(values[row + kGroupStride]);
  }
};

// A tile starts where a group of NVFP4 does.
template <int64_t kGroupStride>
struct Nvfp4Groups {
  static constexpr bool kFolded = true;

  MOE_INLINE Floats pick(const float* values, int64_t row, int) const {
    Floats picked = splat(values[row]);
    MOE_UNROLL
    for (int group = 1; group < kTileColumns / kNvfp4Group; group++) {
      picked = lane_numbers() * kTileVectors < group * kNvfp4Group ? picked : splat(values[row + group * kGroupStride]);
    }
    return picked;
  }
};

struct ManyGroups {
  static constexpr bool kFolded = false;
  int64_t row_stride;

  MOE_INLINE Floats pick(const float* values, int64_t row, int v) const {
    return load<Floats>(values + row * row_stride + v * kLanes);
  }
};

// Calls body(step, operands) with each step's kTileVectors operands.
template <class Math, class Codes, class Groups, class Body>
MOE_INLINE void for_dealt_steps(const TileCodes codes, Groups groups, Prefetcher& prefetcher, Body body) {
  const auto decode = [&](int64_t row, Floats* to) __attribute__((always_inline)) {
    const char* const from = codes.data + row * codes.stride;
    const Words raw = opaque(Codes::kSteps == 8 ? load_shorts(from) : load<Words>(from));
    unrolled<kTileVectors>([&](auto v) __attribute__((always_inline)) {
      const Floats value = Floats(Codes::template step<v>(raw, groups.pick(codes.zeros, row, v)));
      to[v] = (Groups::kFolded ? value : value * Codes::kUnit) * groups.pick(codes.scales, row, v);
    });
  };
  for (int64_t row = 0, step = 0; row < codes.rows;) {
    prefetcher.tick();
    const int64_t end = std::min(row + kChunkSteps * Math::kValues, codes.rows);
    for (; row < end; row += Math::kValues, step++) {
      Floats values[Math::kValues][kTileVectors] = {};
      decode(row, values[0]);
      if (Math::kValues == 2 && row + 1 < end) decode(row + 1, values[Math::kValues - 1]);
      Words operands[kTileVectors];
      write_step<Math, false>(operands, [&](int i, int v) { return values[i][v]; });
      body(step, operands);
    }
  }
}

template <class Math, class Codes, class Groups>
void fill_dealt(const TileCodes& codes, Groups groups, Words* panel, Prefetcher& prefetcher) {
  for_dealt_steps<Math, Codes>(codes, groups, prefetcher, [&](int64_t step, const Words* operands) {
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; v++) panel[step * kTileVectors + v] = operands[v];
  });
  const int64_t steps = ceil_div(codes.rows, Math::kValues);
  std::fill(panel + steps * kTileVectors, panel + round_up(steps, kChunkSteps) * kTileVectors, Words{});
}

// Multiplies so few rows that their sums fit the registers beside the decoding, and no panel is needed.
template <class Math, class Codes, int kRows, class Groups>
void stream_dealt(const TileCodes& codes, Groups groups, const DepthBlock& block, Prefetcher& prefetcher) {
  const uint32_t* const rows = block.rows;
  Floats sums[kRows * kTileVectors] = {};
  const auto multiply = [&](int64_t step, const Words* operands) __attribute__((always_inline)) {
    MOE_UNROLL
    for (int i = 0; i < kRows * kTileVectors; i++) {
      const Words input = Math::broadcast(rows + i / kTileVectors * kBlockSteps + step);
      sums[i] = Math::step(input, operands[i % kTileVectors], sums[i]);
    }
  };
  for_dealt_steps<Math, Codes>(codes, groups, prefetcher, multiply);
  MOE_UNROLL
  for (int i = 0; i < kRows * kTileVectors; i++) {
    float* const total = block.sums + i / kTileVectors * block.sums_stride + i % kTileVectors * kLanes;
    store(total, add_partial(block.first ? Floats{} : load<Floats>(total), sums[i]));
  }
}

// Writes a dealt scale for each column of the tile: for every row, or once if they all share them.
ManyGroups deal_scales(const Matrix& matrix, Range tile, Range depth, float* to) {
  const bool shared = matrix.block_end(depth.begin) >= depth.end;
  for (int64_t row = depth.begin; row < depth.end;) {
    float spread[kTileColumns] = {}, dealt[kTileColumns];
    spread_scales(matrix, matrix.scale_row(row), tile, spread);
    for (int column = 0; column < kTileColumns; column++) dealt[column % 4 * kLanes + column / 4] = spread[column];
    const int64_t end = std::min(matrix.block_end(row), depth.end);
    for (int64_t i = 0; i < (shared ? 1 : end - row); i++, to += kTileColumns) std::memcpy(to, dealt, sizeof(dealt));
    row = end;
  }
  return {shared ? 0 : kTileColumns};
}

}  // namespace

template <class Math>
void scale_along_rows(const Matrix& matrix, Range tile, Range depth, Workspace& space, Prefetcher& prefetcher) {
  transpose_words<Plain>(matrix.data.at(tile.begin, depth.begin), matrix.data.row_stride, tile.size(), depth.size(),
                         space.spare, prefetcher);
  if (decode_in_one_block<Math>(matrix, tile, depth, space, prefetcher)) return;
  if (decode_by_groups<Math>(matrix, tile, depth, space, prefetcher)) return;
  gather_along_rows<Math>(matrix, tile, depth, space.panel, space.spare, prefetcher);
}

template <class Math>
bool DealtPanels<Math>::stream_or_fill(Range tile, Range depth, const DepthBlock& block, Prefetcher& prefetcher) {
  TileCodes codes{matrix_.data.at(depth.begin, matrix_.bytes_for(tile.begin)), matrix_.data.row_stride, depth.size()};
  char padded[kDenseSegmentSteps * Math::kValues][kTileColumns];
  if (tile.size() < kTileColumns) {
    std::memset(padded, 0, sizeof(padded));
    for (int64_t row = 0; row < codes.rows; row++) {
      std::memcpy(padded[row], codes.data + row * codes.stride, matrix_.bytes_for(tile.size()));
    }
    codes = {padded[0], kTileColumns, codes.rows};
  }

  const Range groups{tile.begin / matrix_.block_columns, ceil_div(tile.end, matrix_.block_columns)};
  const bool is_nvfp4 = matrix_.format == Format::kNvfp4;
  if ((groups.size() > 2 && !is_nvfp4) || !gather(groups, depth)) {  // Only FP8 comes here.
    float* const scales = reinterpret_cast<float*>(space_.spare);
    codes.scales = codes.zeros = scales;
    fill_dealt<Math, Fp8>(codes, deal_scales(matrix_, tile, depth, scales), space_.panel, prefetcher);
    return false;
  }
  const int64_t place = (groups.begin - gathered_groups_.begin) * kBlockDepth + depth.begin - gathered_row_;
  codes.scales = reinterpret_cast<float*>(space_.groups.scales) + place;
  codes.zeros = reinterpret_cast<float*>(space_.groups.zeros) + place;
  const bool streams = (groups.size() == 1 || is_nvfp4) && rows_ <= kMostDealtRows;
  const auto run = [&](auto decoder, auto scales) {
    using Codes = decltype(decoder);
    if (!streams) return fill_dealt<Math, Codes>(codes, scales, space_.panel, prefetcher);
    unrolled<kMostDealtRows>([&](auto index) {
      if (rows_ == index + 1) stream_dealt<Math, Codes, index + 1>(codes, scales, block, prefetcher);
    });
  };
  with_code_decoder(matrix_.format, matrix_.zeros.data, [&](auto decoder) {
    using Codes = decltype(decoder);
    if constexpr (std::is_same_v<Codes, Fp4> && kTileColumns > kNvfp4Group) {
      if (is_nvfp4) return run(decoder, Nvfp4Groups<kBlockDepth>{});
    }
    if constexpr (std::is_same_v<Codes, Fp8> || kTileColumns > kNarrowestIntegerGroup) {
      const TwoGroups<kBlockDepth> two{static_cast<int32_t>((groups.end - 1) * matrix_.block_columns - tile.begin)};
      if (groups.size() == 2) return fill_dealt<Math, Codes>(codes, two, space_.panel, prefetcher);
    }
    run(decoder, OneGroup{});
  });
  return streams;
}

template <class Math>
bool DealtPanels<Math>::gather(Range groups, Range depth) {
  const int64_t first_row = depth.begin - depth.begin % kBlockDepth;
  if (first_row == gathered_row_ && groups.end <= gathered_groups_.end) return folded_;
  const int64_t end = std::min(groups.begin + kDeepGroups, ceil_div(strip_.columns.end, matrix_.block_columns));
  gathered_row_ = first_row, gathered_groups_ = {groups.begin, end};
  space_.groups.gather(matrix_, {first_row, std::min(first_row + kBlockDepth, matrix_.rows)}, gathered_groups_,
                       kBlockDepth / kLanes, 1);
  float* const scales = reinterpret_cast<float*>(space_.groups.scales);
  for (int64_t place = 0; matrix_.has_factor() && place < gathered_groups_.size() * kBlockDepth; place += kLanes) {
    store(scales + place, load<Floats>(scales + place) * matrix_.factors_from(first_row + place % kBlockDepth));
  }
  return folded_ = matrix_.format != Format::kFp8 || fold_unit(scales, gathered_groups_.size() * kBlockDepth);
}

template <class Math>
void DealtPanels<Math>::put_in_order(Sums sums) const {
  for (int row = 0; row < rows_; row++) {
    for (int64_t column = 0; column < strip_.columns.size(); column += kTileColumns) {
      interleave_four<Words>(sums.row(row) + column, kVectorBytes, sums.row(row) + column);
    }
  }
}

template void scale_along_rows<FloatMath>(const Matrix&, Range, Range, Workspace&, Prefetcher&);
template class DealtPanels<FloatMath>;
#ifdef MOE_HAS_BF16_PAIRS
template void scale_along_rows<PairMath>(const Matrix&, Range, Range, Workspace&, Prefetcher&);
template class DealtPanels<PairMath>;
#endif

}  // namespace moe::cpu
