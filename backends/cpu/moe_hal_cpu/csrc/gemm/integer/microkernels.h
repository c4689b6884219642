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

// Prefetches the next tile in address order, at the pace at which this one is read.
struct StreamPrefetcher {
  const char *codes, *scales, *zeros;
  int64_t scale_step, zero_step;  // Bytes for each span of one vector.

  template <bool kZeros>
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
  // Where the sums are few, two vectors share each broadcast.
  constexpr int kVectors = kRows * Encoding::kBits <= kRegisters ? 2 : 1;
  StreamPrefetcher prefetcher = shared;
  for (int first = 0; first < kTileVectors; first += kVectors, weights += kVectors * kLanes * stride) {
    Totals* const totals = tile_totals + first;
    const char* from = weights + run.spans.begin * kSpanBytes;
    typename Encoding::Inputs inputs{run.rows.at(0, run.spans.begin)};
    for (uint64_t span = run.spans.begin; span < static_cast<uint64_t>(run.spans.end);) {
      typename Encoding::template Tile<kRows, kVectors> tile(inputs);
      MOE_UNROLL
      for (int i = 0; i < Encoding::kSpans; i++, from += kSpanBytes) {
        prefetcher.fetch_span<kZeros>(kVectors);
        SpanCodes<Codes> codes[kVectors];
        MOE_UNROLL
        for (int v = 0; v < kVectors; v++) load_quads(from + v * kLanes * stride, stride, codes[v].raw);
        tile.add({inputs.first + i},
                 [&](int step, int v) __attribute__((always_inline)) { return codes[v].step(step); });
      }
      add_segment<Encoding, kZeros, kRows, kVectors>(tile, inputs, run.groups, run.group_of(span) + first, totals);
      span += Encoding::kSpans, inputs.first += Encoding::kSpans;
      if (span % kBlockSpans == 0) inputs.first += kRows * inputs.kRowWords - kBlockSpans;
    }
  }
  shared = prefetcher;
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
void multiply_panel(const SpanRun run, const Words* operands, int first_row, Totals* tile_totals) {
  Totals* const totals = tile_totals + first_row * kTileVectors;
  typename Encoding::Inputs inputs{run.rows.at(first_row, run.spans.begin)};
  for (int64_t span = run.spans.begin, end = run.spans.end; span < end; span += Encoding::kSpans) {
    typename Encoding::template Tile<kRows, kTileVectors> tile(inputs);
    MOE_UNROLL
    for (int i = 0; i < Encoding::kSpans; i++, operands += Encoding::kOperands * kTileVectors) {
      tile.add({inputs.first + i},
               [&](int step, int v) __attribute__((always_inline)) { return operands[step * kTileVectors + v]; });
    }
    add_segment<Encoding, kZeros, kRows, kTileVectors>(tile, inputs, run.groups, run.group_of(span), totals);
    inputs.first += Encoding::kSpans;
  }
}

}  // namespace moe::cpu
