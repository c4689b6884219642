#include "gemm/scaled_panels.h"

#include <cfloat>

#include "gemm/panels.h"
#include "gemm/summation.h"
#include "simd/interleave.h"

namespace moe::cpu {
namespace {

static_assert(kTileVectors == 4, "a lane holds four codes");
constexpr int kNarrowestNibbleGroup = 32;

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

// Decodes transposed FP8 words, with one scale for each place in the depth.
template <class Math>
void decode_scaled(const Words* raw, const float* scales, int64_t chunks, Words* panel, Prefetcher& prefetcher) {
  constexpr int kSteps = Fp8::kSteps / Math::kValues, kChunkWords = kChunkSteps / kSteps;
  for (int64_t word = 0; word < chunks * kChunkWords; word++, scales += Fp8::kSteps, panel += kSteps * kTileVectors) {
    if (word % kChunkWords == 0) prefetcher.tick();
    Floats factors[Fp8::kSteps];
    MOE_UNROLL
    for (int i = 0; i < Fp8::kSteps; i++) factors[i] = splat(scales[i]);
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      const Words codes = opaque(*raw++);
      Floats values[Fp8::kSteps];
      unrolled<Fp8::kSteps>([&](auto i) __attribute__((always_inline)) {
        values[i] = Floats(Fp8::step<i>(codes, Floats{})) * factors[i];
      });
      MOE_UNROLL
      for (int step = 0; step < kSteps; step++) {
        write_step<Math, false, 1>(panel + step * kTileVectors + v,
                                   [&](int i, int) { return values[step * Math::kValues + i]; });
      }
    }
  }
}

// A tile's codes in some rows of a matrix.
struct TileCodes {
  const char* data;
  int64_t stride, rows;
};

// Each of these gives pick(values, row, v): the scales or zero points of vector v in a row of the tile.
struct OneGroup {
  MOE_INLINE Floats pick(const float* values, int64_t row, int) const { return splat(values[row]); }
};

template <int64_t kGroupStride>
struct TwoGroups {
  int32_t boundary;  // The first column of the second.

  MOE_INLINE Floats pick(const float* values, int64_t row, int v) const {
    return lane_numbers() * kTileVectors + v < boundary ? splat(values[row]) : splat(values[row + kGroupStride]);
  }
};

struct ManyGroups {
  int64_t row_stride;

  MOE_INLINE Floats pick(const float* values, int64_t row, int v) const {
    return load<Floats>(values + row * row_stride + v * kLanes);
  }
};

template <class Math, class Codes, class Groups>
void decode_dealt(TileCodes codes, Groups groups, const float* scales, const float* zeros, Words* panel,
                  Prefetcher& prefetcher) {
  const auto decode = [&](int64_t row, Floats* to) __attribute__((always_inline)) {
    const char* const from = codes.data + row * codes.stride;
    const Words raw = opaque(Codes::kSteps == 8 ? load_shorts(from) : load<Words>(from));
    unrolled<kTileVectors>([&](auto v) __attribute__((always_inline)) {
      const Floats value = Floats(Codes::template step<v>(raw, groups.pick(zeros, row, v)));
      to[v] = (Codes::kUnit == 1 ? value : value * Codes::kUnit) * groups.pick(scales, row, v);
    });
  };
  for (int64_t row = 0; row < codes.rows; row += Math::kValues, panel += kTileVectors) {
    if (row % (kChunkSteps * Math::kValues) == 0) prefetcher.tick();
    Floats values[Math::kValues][kTileVectors] = {};
    decode(row, values[0]);
    if (Math::kValues == 2 && row + 1 < codes.rows) decode(row + 1, values[Math::kValues - 1]);
    write_step<Math, false>(panel, [&](int i, int v) { return values[i][v]; });
  }
}

// Writes a dealt scale for each column of the tile: for every row, or once if they all share them.
ManyGroups deal_scales(const Matrix& matrix, Range tile, Range depth, float* to) {
  const bool shared = matrix.block_end(depth.begin) >= depth.end;
  for (int64_t row = depth.begin; row < (shared ? depth.begin + 1 : depth.end); row++, to += kTileColumns) {
    float spread[kTileColumns] = {};
    spread_scales(matrix, matrix.scale_row(row), tile, spread);
    for (int column = 0; column < kTileColumns; column++) to[column % 4 * kLanes + column / 4] = spread[column];
  }
  return {shared ? 0 : kTileColumns};
}

}  // namespace

template <class Math>
void scale_along_rows(const Matrix& matrix, Range tile, Range depth, Workspace& space, Prefetcher& prefetcher) {
  constexpr int64_t kChunkDepth = kChunkSteps * Math::kValues;
  float scales[kBlockSteps * Math::kValues] = {};
  spread_scales(matrix, matrix.scale_row(tile.begin), depth, scales);
  if (matrix.block_end(tile.begin) < tile.end || !fold_unit(scales, depth.size())) {
    return gather_along_rows<Math>(matrix, tile, depth, space.panel, space.spare, prefetcher);
  }
  transpose_words<Plain>(matrix.data.at(tile.begin, depth.begin), matrix.data.row_stride, tile.size(), depth.size(),
                         space.spare, prefetcher);
  decode_scaled<Math>(space.spare, scales, ceil_div(depth.size(), kChunkDepth), space.panel, prefetcher);
}

template <class Math>
void DealtPanels<Math>::fill(Range tile, Range depth, Prefetcher& prefetcher) {
  TileCodes codes{matrix_.data.at(depth.begin, matrix_.bytes_for(tile.begin)), matrix_.data.row_stride, depth.size()};
  char padded[kDenseSegmentSteps * Math::kValues][kTileColumns];
  if (tile.size() < kTileColumns) {
    std::memset(padded, 0, sizeof(padded));
    for (int64_t row = 0; row < codes.rows; row++) {
      std::memcpy(padded[row], codes.data + row * codes.stride, matrix_.bytes_for(tile.size()));
    }
    codes = {padded[0], kTileColumns, codes.rows};
  }
  const int64_t steps = ceil_div(codes.rows, Math::kValues);
  std::fill(space_.panel + steps * kTileVectors, space_.panel + round_up(steps, kChunkSteps) * kTileVectors, Words{});

  const Range groups{tile.begin / matrix_.block_columns, ceil_div(tile.end, matrix_.block_columns)};
  if (groups.size() > 2) {  // Only FP8 has such narrow groups.
    float* const scales = reinterpret_cast<float*>(space_.spare);
    const ManyGroups many = deal_scales(matrix_, tile, depth, scales);
    return decode_dealt<Math, Fp8>(codes, many, scales, scales, space_.panel, prefetcher);
  }
  const int64_t place = place_of(groups, depth);
  const float* const scales = reinterpret_cast<float*>(space_.groups.scales) + place;
  const float* const zeros = reinterpret_cast<float*>(space_.groups.zeros) + place;
  with_code_decoder(matrix_.format, matrix_.zeros.data, [&](auto decoder) {
    using Codes = decltype(decoder);
    if constexpr (Codes::kSteps == 4 || kTileColumns > kNarrowestNibbleGroup) {
      const TwoGroups<kBlockDepth> two{static_cast<int32_t>((groups.end - 1) * matrix_.block_columns - tile.begin)};
      if (groups.size() == 2) return decode_dealt<Math, Codes>(codes, two, scales, zeros, space_.panel, prefetcher);
    }
    decode_dealt<Math, Codes>(codes, OneGroup{}, scales, zeros, space_.panel, prefetcher);
  });
}

template <class Math>
int64_t DealtPanels<Math>::place_of(Range groups, Range depth) {
  const int64_t first_row = depth.begin - depth.begin % kBlockDepth;
  if (first_row != gathered_row_ || groups.end > gathered_groups_.end) {
    const int64_t end = std::min(groups.begin + kDeepGroups, ceil_div(strip_.columns.end, matrix_.block_columns));
    gathered_row_ = first_row, gathered_groups_ = {groups.begin, end};
    space_.groups.gather(matrix_, {first_row, std::min(first_row + kBlockDepth, matrix_.rows)}, gathered_groups_,
                         kBlockDepth / kLanes, 1);
  }
  return (groups.begin - gathered_groups_.begin) * kBlockDepth + depth.begin - first_row;
}

template <class Math>
void DealtPanels<Math>::put_in_order(int rows, Sums sums) const {
  for (int row = 0; row < rows; row++) {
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
