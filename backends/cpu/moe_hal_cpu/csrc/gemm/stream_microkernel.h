// The microkernel of gemm/stream_codes.h: a few packed input rows times some segments of the streams.
//
// So few rows and columns give too few independent sums to hide a multiplication's latency. So neighbouring segments
// are *interleaved*: their partial sums are computed side by side, and then added to the totals in order.
#pragma once

#include <algorithm>

#include "gemm/packers.h"
#include "gemm/prefetch.h"
#include "gemm/product.h"
#include "gemm/summation.h"
#include "gemm/workspace.h"

namespace moe::cpu {

// The usual group of 4-bit codes. It has kernels of its own for one or two rows, where computing the addresses of such
// short segments would take a tenth of the time.
constexpr int kShortSegmentSteps = 32;

// Prefetches the next streams' scales or zero points, a part with each segment.
struct ScalePrefetcher {
  const char* first;
  int64_t bytes_per_segment;

  MOE_INLINE void fetch(int64_t segment) const { __builtin_prefetch(first + segment * bytes_per_segment); }
};

// Up to kBatchGroups segments of some streams, for a few rows. `space` holds a scale for each segment.
struct StreamArgs {
  Workspace& space;
  int segment_chunks, input_rows;
  int64_t stride;
  ScalePrefetcher scales, zeros;
  const char* weights = nullptr;
  const char* next = nullptr;  // The weight rows to be read after these.
  int64_t readable_bytes = 0;  // Of each row. Beyond them, codes are taken as zeros.
  Range segments{};
  const uint32_t* rows = nullptr;  // The packed input.
  Sums sums{};
};

// Prefetches consecutive memory, some more with each call.
struct LinearPrefetcher {
  const char* next;

  template <int kBytes>
  MOE_INLINE void fetch() {
    MOE_UNROLL
    for (int byte = 0; byte < kBytes; byte += kCacheLine) __builtin_prefetch(next + byte);
    next += kBytes;
  }
};

template <class Packer>
__attribute__((noinline)) void pack_edge(const char* from, int64_t stride, int64_t bytes, Words* to) {
  Words padded[kLanes] = {};
  for (int row = 0; bytes > 0 && row < kLanes; row++) std::memcpy(padded + row, from + row * stride, bytes);
  Packer::pack(reinterpret_cast<char*>(padded), kVectorBytes, to);
}

// Packs the steps from `first` to `end` into the ring buffer.
template <class Packer>
MOE_INLINE LinearPrefetcher pack_squares(const StreamArgs& args, uint64_t first, uint64_t end, Words* ring,
                                         LinearPrefetcher prefetcher) {
  constexpr int kSquareVectors = Packer::offset(Packer::kSquareSteps) / kVectorBytes;
  const int64_t stride = args.stride, readable = args.readable_bytes;
  // Streams may share a cache set, so one vector of them finishes with its lines before the next starts.
  MOE_UNROLL
  for (int v = 0; v < kCodeVectors; v++) {
    const char* const weights = args.weights + v * kLanes * stride;
    Words* to = ring + v;
    for (uint64_t step = first; step < end; step += Packer::kSquareSteps, to += kSquareVectors) {
      const int64_t byte = step / Packer::kSquareSteps * kVectorBytes;
      prefetcher.fetch<kLanes * kVectorBytes * Packer::kPrefetchQuarters / 4>();
      if (__builtin_expect(readable - byte >= kVectorBytes, 1)) {
        Packer::pack(weights + byte, stride, to);
      } else {
        pack_edge<Packer>(weights + byte, stride, readable - byte, to);
      }
    }
  }
  return prefetcher;
}

// For a packer that decodes. Inlined, its constants would crowd the sums out of the registers.
template <class Packer>
__attribute__((noinline)) LinearPrefetcher pack_squares_out_of_line(const StreamArgs& args, uint64_t first,
                                                                    uint64_t end, Words* ring,
                                                                    LinearPrefetcher prefetcher) {
  return pack_squares<Packer>(args, first, end, ring, prefetcher);
}

// Each interleaved segment's offset from the first, in the input and in the ring buffer. Past `count`, it is 0.
template <class Packer, int kSegments>
struct SegmentOffsets {
  int64_t input[kSegments], ring[kSegments];

  MOE_INLINE SegmentOffsets(int count, uint64_t segment_steps, int input_rows) {
    MOE_UNROLL
    for (int i = 0; i < kSegments; i++) {
      input[i] = i < count ? input_offset(i * segment_steps, input_rows) : 0;
      ring[i] = i < count ? Packer::offset(i * segment_steps) : 0;
    }
  }
};

// kSteps steps of each interleaved segment.
template <class Math, class Packer, int kSteps, int kSegments, int kRows>
MOE_INLINE void multiply_steps(const uint32_t* rows, const char* ring, const SegmentOffsets<Packer, kSegments>& starts,
                               const Floats* zeros, Floats (&sums)[kSegments * kCodeVectors][kRows]) {
  Words words[kSegments * kCodeVectors];
  unrolled<kSteps>([&](auto step) __attribute__((always_inline)) {
    MOE_UNROLL
    for (int segment = 0; segment < kSegments; segment++) {
      Words operands[kCodeVectors];
      MOE_UNROLL
      for (int v = 0, i = segment * kCodeVectors; v < kCodeVectors; v++, i++) {
        operands[v] =
            Packer::template operand<step>(ring + starts.ring[segment] + v * kVectorBytes, words[i], zeros[i]);
      }
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        const Words input = Math::broadcast(rows + starts.input[segment] + row * kBlockSteps + step);
        MOE_UNROLL
        for (int v = 0, i = segment * kCodeVectors; v < kCodeVectors; v++, i++) {
          sums[i][row] = Math::step(input, operands[v], sums[i][row]);
        }
      }
    }
  });
}

// Adds the first `count` partial sums to the totals, in order.
template <int kSegments, int kRows>
MOE_INLINE void add_scaled(const Floats (&sums)[kSegments * kCodeVectors][kRows], int count, const Floats* scales,
                           Sums totals) {
  MOE_UNROLL
  for (int place = 0; place < kRows * kCodeVectors; place++) {
    const int row = place / kCodeVectors, v = place % kCodeVectors;
    Floats total = load<Floats>(totals.row(row) + v * kLanes);
    MOE_UNROLL
    for (int segment = 0, i = v; segment < kSegments; segment++, i += kCodeVectors) {
      if (segment == 0 || segment < count) total = add_partial(total, sums[i][row], scales[i]);
    }
    store(totals.row(row) + v * kLanes, total);
  }
}

// With kShort, segments are kShortSegmentSteps long, so their offsets are constants within one block.
template <class Math, class Packer, int kRows, bool kShort = false>
void multiply_streams(const StreamArgs& shared) {
  constexpr int kSegments = Packer::interleaved_segments(kRows), kSteps = Packer::unrolled_steps(kRows);
  constexpr int kStepBytes = kCodeStreams * kVectorBytes / Packer::kSquareSteps;
  // Raw words are packed one iteration early, so that their loads overlap the multiplying.
  constexpr bool kEarly = kShort && !Packer::kDecodes;
  const StreamArgs args = shared;  // A local copy, which the compiler need not reload after each store.
  const Range segments = args.segments;
  const int input_rows = kShort ? kRows : args.input_rows;
  const uint64_t segment_steps = kShort ? kShortSegmentSteps : args.segment_chunks * kChunkSteps;
  // Each refill packs the interleaved segments or one square, whichever is longer. Both are powers of two.
  const uint64_t fill_steps = std::max<uint64_t>(kSegments * segment_steps, Packer::kSquareSteps);
  const auto in_ring = [&](uint64_t step) {
    return reinterpret_cast<char*>(args.space.panel) + Packer::offset(step & ((1 + kEarly) * fill_steps - 1));
  };

  // Prefetches are spread over both packing and multiplying, so that memory is never idle.
  LinearPrefetcher prefetcher{args.next + segments.begin * segment_steps * kStepBytes};
  const auto fill = [&](uint64_t step) __attribute__((always_inline)) {
    const uint64_t end = std::min(step + fill_steps, segments.end * segment_steps);
    Words* const to = reinterpret_cast<Words*>(in_ring(step));
    if constexpr (Packer::kDecodes) {
      prefetcher = pack_squares_out_of_line<Packer>(shared, step, end, to, prefetcher);
    } else {
      prefetcher = pack_squares<Packer>(args, step, end, to, prefetcher);
    }
  };
  if (kEarly) fill(segments.begin * segment_steps);

  const Sums totals = args.sums;
  for (int row = 0; !segments.begin && row < kRows; row++) {
    MOE_UNROLL
    for (int v = 0; v < kCodeVectors; v++) store(totals.row(row) + v * kLanes, Floats{});
  }
  SegmentOffsets<Packer, kSegments> starts(kSegments, segment_steps, input_rows);
  for (int64_t first = segments.begin; first < segments.end; first += kSegments) {
    // Sums past the last segment are computed and dropped. Short segments read only the block's padding there.
    const int count = static_cast<int>(std::min<int64_t>(kSegments, segments.end - first));
    if (!kShort && __builtin_expect(count < kSegments, 0)) starts = {count, segment_steps, input_rows};
    if (first * segment_steps % Packer::kSquareSteps == 0) fill(first * segment_steps + kEarly * fill_steps);
    MOE_UNROLL
    for (int i = 0; i < kSegments; i += 2) args.scales.fetch(first + i);
    if (Packer::kHasZeros) args.zeros.fetch(first);

    const uint32_t* const rows = args.rows + input_offset(first * segment_steps, input_rows);
    const char* const ring = in_ring(first * segment_steps);
    const int64_t group = (first - segments.begin) * kCodeVectors;
    Floats sums[kSegments * kCodeVectors][kRows] = {};
    uint64_t step = 0;
    do {
      prefetcher.fetch<kSegments * kSteps * kStepBytes * (4 - Packer::kPrefetchQuarters) / 4>();
      multiply_steps<Math, Packer, kSteps>(rows + step, ring + Packer::offset(step), starts,
                                           args.space.groups.zeros + group, sums);
      step += kSteps;
    } while (step < segment_steps);

    add_scaled<kSegments>(sums, count, args.space.groups.scales + group, totals);
  }
}

}  // namespace moe::cpu
