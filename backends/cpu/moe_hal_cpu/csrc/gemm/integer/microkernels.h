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
  const int64_t segment_spans = Encoding::kBits == 8 ? run.rows.segment_spans : 1, end = run.spans.end;
  const uint32_t* const words = run.rows.words;
  for (int64_t span = run.spans.begin; span < end;) {
    const uint64_t place = span;
    const typename Encoding::Inputs first{words + place / kBlockSpans * kRows * Encoding::Inputs::kRowWords +
                                          place % kBlockSpans};
    const int64_t group = run.group_of(span) + v, segment_end = std::min(span + segment_spans, end);
    typename Encoding::template Tile<kRows, 1> tile(first);
    auto inputs = first;
    do {
      MOE_UNROLL
      for (int byte = 0; byte < kLanes * kSpanBytes; byte += kCacheLine) __builtin_prefetch(ahead.codes + byte);
      __builtin_prefetch(ahead.scales);
      if (kZeros) __builtin_prefetch(ahead.zeros), ahead.zeros += ahead.zero_step;
      ahead.codes += kLanes * kSpanBytes, ahead.scales += ahead.scale_step;
      SpanCodes<Codes> codes;
      load_quads(weights + span * kSpanBytes, stride, codes.raw);
      tile.add(inputs, [&](int step, int) __attribute__((always_inline)) { return codes.step(step); });
      inputs.first++;
    } while (++span < segment_end && Encoding::kBits == 8);
    const SegmentScales<Encoding::kBits, kZeros> scales(run.groups, group);
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) scales.add(tile.total(row, 0), first, row, totals[row]);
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

// kRows rows from `first_row` times a panel.
template <class Encoding, bool kZeros, int kRows>
void multiply_panel(const SpanRun& run, const Words* panel, int first_row, Totals* tile_totals,
                    Prefetcher& prefetcher) {
  constexpr int kVectors = Encoding::kVectors;
  const int64_t segment_spans = Encoding::kBits == 8 ? run.rows.segment_spans : 1, end = run.spans.end;
  const typename Encoding::Inputs start{run.rows.at(first_row, run.spans.begin)};
  for (int first_vector = 0; first_vector < kTileVectors; first_vector += kVectors) {
    const Words* operands = panel + first_vector;
    Totals* const totals = tile_totals + first_row * kTileVectors + first_vector;
    auto inputs = start;
    for (int64_t span = run.spans.begin; span < end;) {
      prefetcher.tick();
      const auto first = inputs;
      const int64_t group = run.group_of(span) + first_vector, segment_end = std::min(span + segment_spans, end);
      typename Encoding::template Tile<kRows, kVectors> tile(first);
      do {
        tile.add(inputs,
                 [&](int step, int v) __attribute__((always_inline)) { return operands[step * kTileVectors + v]; });
        inputs.first++, operands += Encoding::kOperands * kTileVectors;
      } while (++span < segment_end && Encoding::kBits == 8);
      MOE_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const SegmentScales<Encoding::kBits, kZeros> scales(run.groups, group + v);
        MOE_UNROLL
        for (int row = 0; row < kRows; row++)
          scales.add(tile.total(row, v), first, row, totals[row * kTileVectors + v]);
      }
    }
  }
}

}  // namespace moe::cpu
