// The two inner loops of integer arithmetic. Each adds some spans to the totals of a few rows.
#pragma once

#include "gemm/integer/inputs.h"
#include "gemm/prefetch.h"
#include "gemm/scales.h"

namespace moe::cpu {

// A panel of this depth takes 8 to 32 KiB, by the encoding and the vectors' width.
constexpr int kPanelSpans = 8;

// Some spans of one tile of columns. They lie within one batch of scale groups.
struct SpanRun {
  const RoundedRows& rows;
  const GroupScales& groups;
  SpanGroups span_groups;
  Range spans;

  // The place of a span's scale and zero point, for the tile's first vector.
  MOE_INLINE int64_t group_of(uint64_t span, int half = 0) const {
    return span_groups.of(span, half) % kBatchGroups * kTileVectors;
  }
};

// Scales a segment's sums, and adds them to the totals. `group` is the place of the first vector's scale.
template <class Encoding, bool kZeros, int kRows, int kVectors, class Tile>
MOE_INLINE void add_segment(const Tile& tile, typename Encoding::Inputs inputs, const GroupScales& groups,
                            int64_t group, Totals* totals) {
  MOE_UNROLL
  for (int v = 0; v < kVectors; v++) {
    const Floats scale = groups.scales[group + v];
    // The offset has been subtracted already. A zero point away from it makes the largest code larger.
    const Floats shift = kZeros ? float{Int4Bytes::kOffset} - groups.zeros[group + v] : Floats{};
    const Floats reach = fma(absolute(shift), splat(1.0f / Int4Bytes::kReach), splat(1));
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      Totals& total = totals[row * kTileVectors + v];
      Floats sum = to_floats(tile.total(row, v));
      // Both terms are exact wherever they might cancel.
      if (kZeros) sum = fma(shift, inputs.number(row, kSum), sum);
      sum *= inputs.number(row, kScale);
      total.value = fma(sum, scale, total.value);
      if (Encoding::kBits == 8) continue;
      const Floats loss = inputs.number(row, kLoss);
      total.slack = fma(kZeros ? fma(-loss, reach, absolute(sum)) : absolute(sum) - loss, absolute(scale), total.slack);
    }
  }
}

// The same for a span in two parts. `first` has the first part's scaled sums, and `group` is the place of its scale.
template <class Encoding, int kRows, int kVectors, class Tile>
MOE_INLINE void add_parts(const Floats (&first)[kRows][kVectors], const Tile& second, typename Encoding::Inputs inputs,
                          const GroupScales& groups, int64_t group, Totals* totals) {
  MOE_UNROLL
  for (int v = 0; v < kVectors; v++) {
    const Floats scale = groups.scales[group + kTileVectors + v];
    const Floats reach = Floats(larger(Ints(absolute(groups.scales[group + v])), Ints(absolute(scale))));
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      Totals& total = totals[row * kTileVectors + v];
      const Floats sum = fma(to_floats(second.total(row, v)), scale, first[row][v]), unit = inputs.number(row, kScale);
      total.value = fma(sum, unit, total.value);
      if (Encoding::kBits == 8) continue;
      total.slack = fma(absolute(sum), unit, fma(-inputs.number(row, kLoss), reach, total.slack));
    }
  }
}

// Adds one segment to the totals. operands_of(i) gives the `operand` of its i-th span, as a tile takes it.
template <class Encoding, bool kZeros, int kRows, int kVectors, class OperandsOf>
MOE_INLINE void multiply_segment(typename Encoding::Inputs inputs, OperandsOf operands_of, const GroupScales& groups,
                                 int64_t group, Totals* totals) {
  using Tile = typename Encoding::template Tile<kRows, kVectors>;
  Tile tile(inputs, 0);
  if constexpr (Encoding::kParts == 1) {
    MOE_UNROLL
    for (int i = 0; i < Encoding::kSpans; i++) tile.add({inputs.first + i}, 0, operands_of(i));
    add_segment<Encoding, kZeros, kRows, kVectors>(tile, inputs, groups, group, totals);
  } else {
    const auto operand = operands_of(0);
    tile.add(inputs, 0, operand);
    Floats first[kRows][kVectors];
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) {
      const int row = i / kVectors, v = i % kVectors;
      first[row][v] = Floats(opaque(Words(to_floats(tile.total(row, v)) * groups.scales[group + v])));
    }
    Tile second(inputs, 1);
    second.add(inputs, 1, operand);
    add_parts<Encoding>(first, second, inputs, groups, group, totals);
  }
}

// Prefetches the next tile in address order, at the pace at which this one is read.
struct StreamPrefetcher {
  const char *codes, *scales, *zeros;
  int64_t scale_step, zero_step;  // Bytes for each span of one vector.

  template <int kSpanBytes, bool kZeros>
  MOE_INLINE void fetch_span(int vectors) {
    MOE_UNROLL
    for (int byte = 0; byte < vectors * kLanes * kSpanBytes; byte += kCacheLine) __builtin_prefetch(codes + byte);
    __builtin_prefetch(scales);
    if (vectors * kLanes * sizeof(float) > kCacheLine) __builtin_prefetch(scales + kCacheLine);
    if (kZeros) __builtin_prefetch(zeros), zeros += vectors * zero_step;
    codes += vectors * kLanes * kSpanBytes, scales += vectors * scale_step;
  }
};

// kRows rows times a whole tile, whose codes go from memory through registers straight into the sums.
template <class Encoding, class Codes, bool kZeros, int kRows>
void stream_tile(const SpanRun run, const char* weights, int64_t stride, Totals* tile_totals,
                 StreamPrefetcher& shared) {
  using Span = SpanWords<Codes::kSpanWords>;
  // Where the sums and the codes leave registers free, two vectors share each broadcast.
  constexpr int kVectors = kRows * Encoding::kBits <= kRegisters && 4 * Codes::kSpanWords <= kRegisters ? 2 : 1;
  StreamPrefetcher prefetcher = shared;
  for (int first = 0; first < kTileVectors; first += kVectors, weights += kVectors * kLanes * stride) {
    Totals* const totals = tile_totals + first;
    const char* from = weights + run.spans.begin * Span::kBytes;
    typename Encoding::Inputs inputs{run.rows.at(0, run.spans.begin)};
    for (uint64_t span = run.spans.begin; span < static_cast<uint64_t>(run.spans.end);) {
      Span codes[kVectors];
      const auto load_span = [&](int) __attribute__((always_inline)) {
        prefetcher.fetch_span<Span::kBytes, kZeros>(kVectors);
        MOE_UNROLL
        for (int v = 0; v < kVectors; v++) codes[v].load(from + v * kLanes * stride, stride);
        from += Span::kBytes;
        return [&](int index, int v)
                   __attribute__((always_inline)) { return Encoding::template operand<Codes>(codes[v].raw, index); };
      };
      multiply_segment<Encoding, kZeros, kRows, kVectors>(inputs, load_span, run.groups, run.group_of(span) + first,
                                                          totals);
      span += Encoding::kSpans, inputs.first += Encoding::kSpans;
      if (span % kBlockSpans == 0) inputs.first += kRows * inputs.kRowWords - kBlockSpans;
    }
  }
  shared = prefetcher;
}

// Decodes up to kPanelSpans spans of the tile that starts at weight row `column`, in whole segments.
template <class Encoding, class Codes>
void prepare_panel(const Matrix& matrix, int64_t column, Range spans, Words* panel, Prefetcher& prefetcher) {
  using Span = SpanWords<Codes::kSpanWords>;
  spans.end = round_up(spans.end, Encoding::kSpans);
  const bool whole = column + kTileColumns <= matrix.rows && spans.end * kSpanDepth <= matrix.columns;
  const int64_t stride = matrix.data.row_stride;
  for (int v = 0; v < kTileVectors; v++, column += kLanes) {
    const char* const weights = whole ? matrix.data.at(column, 0) : nullptr;
    Words* operands = panel + v;
    for (int64_t span = spans.begin; span < spans.end; span++, operands += Encoding::kOperands * kTileVectors) {
      prefetcher.tick();
      Span codes;
      if (__builtin_expect(whole, 1)) {
        codes.load(weights + span * Span::kBytes, stride);
      } else {
        codes = Span::anywhere(matrix, column, span);
      }
      Encoding::template prepare<Codes>(codes.raw, operands);
    }
  }
}

// kRows rows from `first_row` times a panel.
template <class Encoding, bool kZeros, int kRows>
void multiply_panel(const SpanRun run, const Words* operands, int first_row, Totals* tile_totals) {
  constexpr int kSpanVectors = Encoding::kOperands * kTileVectors;
  Totals* const totals = tile_totals + first_row * kTileVectors;
  typename Encoding::Inputs inputs{run.rows.at(first_row, run.spans.begin)};
  for (int64_t span = run.spans.begin, end = run.spans.end; span < end; span += Encoding::kSpans) {
    const auto operands_of = [&](int i) __attribute__((always_inline)) {
      return [from = operands + i * kSpanVectors](int index, int v)
                 __attribute__((always_inline)) { return from[index * kTileVectors + v]; };
    };
    multiply_segment<Encoding, kZeros, kRows, kTileVectors>(inputs, operands_of, run.groups, run.group_of(span),
                                                            totals);
    inputs.first += Encoding::kSpans, operands += Encoding::kSpans * kSpanVectors;
  }
}

}  // namespace moe::cpu
