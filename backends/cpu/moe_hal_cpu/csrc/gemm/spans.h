// The inner loops of gemm/stream_codes.h: a few staged rows times some chains of the streams.
//
// So few columns give too few chains of steps to hide a multiplication's latency. Instead, neighbouring chains along
// the depth run side by side, as a *span*, and their sums are then scaled and added in order. The chains are those of
// gemm/tile.h, so the bits are the same.
#pragma once

#include <algorithm>

#include "gemm/feeds.h"
#include "gemm/prefetch.h"
#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// The usual group of 4-bit codes. For a row or two, finding each such span takes a tenth of the time.
constexpr int kShortChainSteps = 32;

// The next streams' scales or zero points, of which a share is prefetched with each chain.
struct GridAhead {
  const char* first;
  int64_t bytes_per_chain;

  MOE_INLINE void fetch(int64_t chain) const { __builtin_prefetch(first + chain * bytes_per_chain); }
};

// Up to kBatchGroups chains of some streams, for a few rows. `space` holds a scale for each chain.
struct Batch {
  Workspace& space;
  int chain_chunks, staged_rows;
  int64_t stride;
  GridAhead scales, zeros;
  const char* weights = nullptr;
  const char* next = nullptr;  // The weight rows to be read after these.
  int64_t readable_bytes = 0;  // Of each row. Beyond them, codes are taken as zeros.
  Range chains{};
  const uint32_t* rows = nullptr;  // Staged.
  Sums sums{};
};

// Fetches a run of memory at the pace of the calls.
struct RunAhead {
  const char* next;

  template <int kBytes>
  MOE_INLINE void fetch() {
    MOE_UNROLL
    for (int byte = 0; byte < kBytes; byte += kCacheLine) __builtin_prefetch(next + byte);
    next += kBytes;
  }
};

template <class Feed>
__attribute__((noinline)) void put_edge(const char* from, int64_t stride, int64_t bytes, Words* to) {
  Words padded[kLanes] = {};
  for (int row = 0; bytes > 0 && row < kLanes; row++) std::memcpy(padded + row, from + row * stride, bytes);
  Feed::put(reinterpret_cast<char*>(padded), kVectorBytes, to);
}

// Feeds the ring with the squares from one step to another.
template <class Feed>
MOE_INLINE RunAhead put_squares(const Batch& batch, uint64_t first, uint64_t end, Words* ring, RunAhead ahead) {
  constexpr int kSquareVectors = Feed::offset(Feed::kSquareSteps) / kVectorBytes;
  const int64_t stride = batch.stride, readable = batch.readable_bytes;
  // Streams may share a cache set, so one vector of them finishes with its lines before the next starts.
  MOE_UNROLL
  for (int v = 0; v < kCodeVectors; v++) {
    const char* const weights = batch.weights + v * kLanes * stride;
    Words* to = ring + v;
    for (uint64_t step = first; step < end; step += Feed::kSquareSteps, to += kSquareVectors) {
      const int64_t byte = step / Feed::kSquareSteps * kVectorBytes;
      ahead.fetch<kLanes * kVectorBytes * Feed::kQuartersFetched / 4>();
      if (__builtin_expect(readable - byte >= kVectorBytes, 1)) {
        Feed::put(weights + byte, stride, to);
      } else {
        put_edge<Feed>(weights + byte, stride, readable - byte, to);
      }
    }
  }
  return ahead;
}

// For a feed that decodes. Inlined, its constants would crowd the sums out of the registers.
template <class Feed>
__attribute__((noinline)) RunAhead put_squares_apart(const Batch& batch, uint64_t first, uint64_t end, Words* ring,
                                                     RunAhead ahead) {
  return put_squares<Feed>(batch, first, end, ring, ahead);
}

// Where each chain of a span starts, from the span's start. Any past the first `count` repeat the first.
template <class Feed, int kChains>
struct ChainStarts {
  int64_t staged[kChains], ring[kChains];

  MOE_INLINE ChainStarts(int count, uint64_t chain_steps, int staged_rows) {
    MOE_UNROLL
    for (int i = 0; i < kChains; i++) {
      staged[i] = i < count ? staged_offset(i * chain_steps, staged_rows) : 0;
      ring[i] = i < count ? Feed::offset(i * chain_steps) : 0;
    }
  }
};

// kSteps steps of each chain in a span.
template <class Math, class Feed, int kSteps, int kChains, int kRows>
MOE_INLINE void multiply_steps(const uint32_t* rows, const char* ring, const ChainStarts<Feed, kChains>& starts,
                               const Floats* zeros, Floats (&sums)[kChains * kCodeVectors][kRows]) {
  Words words[kChains * kCodeVectors];
  unrolled<kSteps>([&](auto step) __attribute__((always_inline)) {
    MOE_UNROLL
    for (int chain = 0; chain < kChains; chain++) {
      Words operands[kCodeVectors];
      MOE_UNROLL
      for (int v = 0, i = chain * kCodeVectors; v < kCodeVectors; v++, i++) {
        operands[v] = Feed::template operand<step>(ring + starts.ring[chain] + v * kVectorBytes, words[i], zeros[i]);
      }
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        const Words input = Math::broadcast(rows + starts.staged[chain] + row * kBlockSteps + step);
        MOE_UNROLL
        for (int v = 0, i = chain * kCodeVectors; v < kCodeVectors; v++, i++) {
          sums[i][row] = Math::step(input, operands[v], sums[i][row]);
        }
      }
    }
  });
}

// Adds the first `count` chains of a span to the totals, in order.
template <int kChains, int kRows>
MOE_INLINE void add_scaled(const Floats (&sums)[kChains * kCodeVectors][kRows], int count, const Floats* scales,
                           Sums totals) {
  MOE_UNROLL
  for (int place = 0; place < kRows * kCodeVectors; place++) {
    const int row = place / kCodeVectors, v = place % kCodeVectors;
    Floats total = load<Floats>(totals.row(row) + v * kLanes);
    MOE_UNROLL
    for (int chain = 0, i = v; chain < kChains; chain++, i += kCodeVectors) {
      if (chain == 0 || chain < count) total = fma(sums[i][row], scales[i], total);
    }
    store(totals.row(row) + v * kLanes, total);
  }
}

// With kShort, chains are kShortChainSteps long, so a span's addresses are constants and it lies within one block.
template <class Math, class Feed, int kRows, bool kShort = false>
void multiply_batch(const Batch& shared) {
  constexpr int kChains = Feed::span_chains(kRows), kSteps = Feed::unrolled_steps(kRows);
  constexpr int kStepBytes = kCodeStreams * kVectorBytes / Feed::kSquareSteps;
  // Raw words are put in the ring a turn early, so that their loads overlap the multiplying.
  constexpr bool kEarly = kShort && !Feed::kDecodes;
  const Batch batch = shared;  // Stores cannot force a copy to be read again.
  const Range chains = batch.chains;
  const int staged_rows = kShort ? kRows : batch.staged_rows;
  const uint64_t chain_steps = kShort ? kShortChainSteps : batch.chain_chunks * kChunkSteps;
  // The ring is filled by a span or a square at a time, whichever is longer. Both are powers of two.
  const uint64_t fill_steps = std::max<uint64_t>(kChains * chain_steps, Feed::kSquareSteps);
  const auto in_ring = [&](uint64_t step) {
    return reinterpret_cast<char*>(batch.space.panel) + Feed::offset(step & ((1 + kEarly) * fill_steps - 1));
  };

  // Some is fetched while feeding and the rest while multiplying, so that memory is never left idle.
  RunAhead ahead{batch.next + chains.begin * chain_steps * kStepBytes};
  const auto fill = [&](uint64_t step) __attribute__((always_inline)) {
    const uint64_t end = std::min(step + fill_steps, chains.end * chain_steps);
    Words* const to = reinterpret_cast<Words*>(in_ring(step));
    if constexpr (Feed::kDecodes) {
      ahead = put_squares_apart<Feed>(shared, step, end, to, ahead);
    } else {
      ahead = put_squares<Feed>(batch, step, end, to, ahead);
    }
  };
  if (kEarly) fill(chains.begin * chain_steps);

  const Sums totals = batch.sums;
  for (int row = 0; !chains.begin && row < kRows; row++) {
    MOE_UNROLL
    for (int v = 0; v < kCodeVectors; v++) store(totals.row(row) + v * kLanes, Floats{});
  }
  ChainStarts<Feed, kChains> starts(kChains, chain_steps, staged_rows);
  for (int64_t first = chains.begin; first < chains.end; first += kChains) {
    // A span may pass the last chain, and drops those sums. Short chains meet only the block's padding there.
    const int count = static_cast<int>(std::min<int64_t>(kChains, chains.end - first));
    if (!kShort && __builtin_expect(count < kChains, 0)) starts = {count, chain_steps, staged_rows};
    if (first * chain_steps % Feed::kSquareSteps == 0) fill(first * chain_steps + kEarly * fill_steps);
    MOE_UNROLL
    for (int i = 0; i < kChains; i += 2) batch.scales.fetch(first + i);
    if (Feed::kHasZeros) batch.zeros.fetch(first);

    const uint32_t* const rows = batch.rows + staged_offset(first * chain_steps, staged_rows);
    const char* const ring = in_ring(first * chain_steps);
    const int64_t group = (first - chains.begin) * kCodeVectors;
    Floats sums[kChains * kCodeVectors][kRows] = {};
    uint64_t step = 0;
    do {
      ahead.fetch<kChains * kSteps * kStepBytes * (4 - Feed::kQuartersFetched) / 4>();
      multiply_steps<Math, Feed, kSteps>(rows + step, ring + Feed::offset(step), starts,
                                         batch.space.groups.zeros + group, sums);
      step += kSteps;
    } while (step < chain_steps);

    add_scaled<kChains>(sums, count, batch.space.groups.scales + group, totals);
  }
}

}  // namespace moe::cpu
