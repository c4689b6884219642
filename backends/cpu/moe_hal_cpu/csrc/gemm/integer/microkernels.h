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
  int group_shift;
  Range spans;

  // The place of a span's scale and zero point, for the tile's first vector.
  MOE_INLINE int64_t group_of(uint64_t span) const { return (span >> group_shift) % kBatchGroups * kTileVectors; }
};

// One vector of columns' scales for a segment.
template <int kBits, bool kZeros>
struct SegmentScales {
  Floats scale, size, zero, reach;

  MOE_INLINE SegmentScales(const GroupScales& groups, int64_t place) : scale(groups.scales[place]) {
    size = absolute(scale);
    // The offset has been subtracted already. A zero point away from it makes the largest code larger.
    zero = kZeros ? float{Int4Bytes::kOffset} - groups.zeros[place] : Floats{};
    reach = fma(absolute(zero), splat(-1.0f / Int4Bytes::kReach), splat(-1));
  }

  template <class Inputs>
  MOE_INLINE void add(Ints exact, Inputs inputs, int row, Totals& totals) const {
    Floats sum = to_floats(exact);
    // Both terms are exact wherever they might cancel.
    if (kZeros) sum = fma(zero, inputs.number(row, kSum), sum);
    sum *= inputs.number(row, kScale);
    totals.value = fma(sum, scale, totals.value);
    if (kBits == 8) return;
    const Floats loss = inputs.number(row, kLoss);
    totals.slack = fma(kZeros ? fma(loss, reach, absolute(sum)) : absolute(sum) - loss, size, totals.slack);
  }
};

// What is read after the streams: as many codes, and their scales and zero points.
struct StreamPrefetch {
  const char *codes, *scales, *zeros;
  int64_t scale_step, zero_step;  // Bytes for each span of one vector.
};

// kRows rows times vector `v` of a tile, whose codes go from memory through registers straight into the sums.
template <class Encoding, class Codes, bool kZeros, int kRows>
void stream_spans(const SpanRun& run, const char* weights, int64_t stride, int v, Totals* tile_totals,
                  StreamPrefetch& shared) {
  StreamPrefetch ahead = shared;
  Totals totals[kRows];
  MOE_UNROLL
  for (int row = 0; row < kRows; row++) totals[row] = tile_totals[row * kTileVectors + v];
  for (uint64_t span = run.spans.begin, end = run.spans.end; span < end; span += Encoding::kSpans) {
    const typename Encoding::Inputs inputs{run.rows.words + span / kBlockSpans * kRows * Encoding::Inputs::kRowWords +
                                           span % kBlockSpans};
    typename Encoding::template Tile<kRows, 1> tile(inputs);
    MOE_UNROLL
    for (int i = 0; i < Encoding::kSpans; i++) {
      MOE_UNROLL
      for (int byte = 0; byte < kLanes * kSpanBytes; byte += kCacheLine) __builtin_prefetch(ahead.codes + byte);
      __builtin_prefetch(ahead.scales);
      if (kZeros) __builtin_prefetch(ahead.zeros), ahead.zeros += ahead.zero_step;
      ahead.codes += kLanes * kSpanBytes, ahead.scales += ahead.scale_step;
      SpanCodes<Codes> codes;
      load_quads(weights + (span + i) * kSpanBytes, stride, codes.raw);
      tile.add({inputs.first + i}, [&](int step, int) __attribute__((always_inline)) { return codes.step(step); });
    }
    const SegmentScales<Encoding::kBits, kZeros> scales(run.groups, run.group_of(span) + v);
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) scales.add(tile.total(row, 0), inputs, row, totals[row]);
  }
  MOE_UNROLL
  for (int row = 0; row < kRows; row++) tile_totals[row * kTileVectors + v] = totals[row];
  shared = ahead;
}

// Decodes up to kPanelSpans spans of the tile that starts at weight row `column`.
template <class Encoding, class Codes>
void prepare_panel(const Matrix& matrix, int64_t column, Range spans, Words* panel, Prefetcher& prefetcher) {
  const bool whole = column + kTileColumns <= matrix.rows && spans.end * kSpanDepth <= matrix.columns;
  const int64_t stride = matrix.data.row_stride;
  for (int v = 0; v < kTileVectors; v++, column += kLanes) {
    const char* const weights = whole ? matrix.data.at(column, 0) : nullptr;
    Words* operands = panel + v;
    for (int64_t span = spans.begin; span < spans.end; span++, operands += Encoding::kOperands * kTileVectors) {
      prefetcher.tick();
      SpanCodes<Codes> codes;
      if (__builtin_expect(whole, 1)) {
        load_quads(weights + span * kSpanBytes, stride, codes.raw);
      } else {
        Words padded[4];
        load_span(matrix, column, span, padded);
        std::copy_n(padded, 4, codes.raw);
      }
      Encoding::prepare(codes, operands);
    }
  }
}

// kRows rows from `first_row` times a panel. Where a last segment is short, the panel's leftovers meet zero inputs.
template <class Encoding, bool kZeros, int kRows>
void multiply_panel(const SpanRun& run, const Words* operands, int first_row, Totals* tile_totals) {
  Totals* const totals = tile_totals + first_row * kTileVectors;
  typename Encoding::Inputs inputs{run.rows.at(first_row, run.spans.begin)};
  for (int64_t span = run.spans.begin, end = run.spans.end; span < end; span += Encoding::kSpans) {
    typename Encoding::template Tile<kRows, kTileVectors> tile(inputs);
    MOE_UNROLL
    for (int i = 0; i < Encoding::kSpans; i++, operands += Encoding::kOperands * kTileVectors) {
      tile.add({inputs.first + i},
               [&](int step, int v) __attribute__((always_inline)) { return operands[step * kTileVectors + v]; });
    }
    const int64_t group = run.group_of(span);
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      const SegmentScales<Encoding::kBits, kZeros> scales(run.groups, group + v);
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) scales.add(tile.total(row, v), inputs, row, totals[row * kTileVectors + v]);
    }
    inputs.first += Encoding::kSpans;
  }
}

}  // namespace moe::cpu
