#include "gemm/stream_codes.h"

#include "gemm/prefetch.h"

namespace moe::cpu {
namespace {

constexpr int kVectors = kCodeVectors;
// The usual group of 4-bit codes. For a row or two, finding each such span takes a tenth of the time.
constexpr int kShortChainSteps = 32;

// The next streams' scales or zero points, of which a share is prefetched with each chain.
struct GridAhead {
  const char* first;
  int64_t bytes_per_chain;
};

// Up to kBatchGroups chains of some streams, for up to kPassRows rows. `space` holds a scale for each chain.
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
struct Pacer {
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
MOE_INLINE Pacer put_squares(const Batch& batch, uint64_t first, uint64_t end, Words* ring, Pacer ahead) {
  constexpr int kSquareVectors = Feed::offset(Feed::kSquareSteps) / kVectorBytes;
  const int64_t stride = batch.stride, readable = batch.readable_bytes;
  // Streams may share a cache set, so one vector of them finishes with its lines before the next starts.
  MOE_UNROLL
  for (int v = 0; v < kVectors; v++) {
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
__attribute__((noinline)) Pacer put_squares_apart(const Batch& batch, uint64_t first, uint64_t end, Words* ring,
                                                  Pacer ahead) {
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
                               const Floats* zeros, Floats (&sums)[kChains * kVectors][kRows]) {
  Words words[kChains * kVectors];
  unrolled<kSteps>([&](auto step) __attribute__((always_inline)) {
    MOE_UNROLL
    for (int chain = 0; chain < kChains; chain++) {
      Words operands[kVectors];
      MOE_UNROLL
      for (int v = 0, i = chain * kVectors; v < kVectors; v++, i++) {
        operands[v] = Feed::template operand<step>(ring + starts.ring[chain] + v * kVectorBytes, words[i], zeros[i]);
      }
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        const Words input = Math::broadcast(rows + starts.staged[chain] + row * kBlockSteps + step);
        MOE_UNROLL
        for (int v = 0, i = chain * kVectors; v < kVectors; v++, i++) {
          sums[i][row] = Math::step(input, operands[v], sums[i][row]);
        }
      }
    }
  });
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
  Pacer ahead{batch.next + chains.begin * chain_steps * kStepBytes};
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
    for (int v = 0; v < kVectors; v++) store(totals.row(row) + v * kLanes, Floats{});
  }
  ChainStarts<Feed, kChains> starts(kChains, chain_steps, staged_rows);
  for (int64_t first = chains.begin; first < chains.end; first += kChains) {
    // A span may pass the last chain, and drops those sums. Short chains meet only the block's padding there.
    const int count = static_cast<int>(std::min<int64_t>(kChains, chains.end - first));
    if (!kShort && __builtin_expect(count < kChains, 0)) starts = {count, chain_steps, staged_rows};
    if (first * chain_steps % Feed::kSquareSteps == 0) fill(first * chain_steps + kEarly * fill_steps);
    MOE_UNROLL
    for (int i = 0; i < kChains; i += 2)
      __builtin_prefetch(batch.scales.first + (first + i) * batch.scales.bytes_per_chain);
    if (Feed::kHasZeros) __builtin_prefetch(batch.zeros.first + first * batch.zeros.bytes_per_chain);

    const uint32_t* const rows = batch.rows + staged_offset(first * chain_steps, staged_rows);
    const char* const ring = in_ring(first * chain_steps);
    const int64_t group = (first - chains.begin) * kVectors;
    Floats sums[kChains * kVectors][kRows] = {};
    uint64_t step = 0;
    do {
      ahead.fetch<kChains * kSteps * kStepBytes * (4 - Feed::kQuartersFetched) / 4>();
      multiply_steps<Math, Feed, kSteps>(rows + step, ring + Feed::offset(step), starts,
                                         batch.space.groups.zeros + group, sums);
      step += kSteps;
    } while (step < chain_steps);

    const Floats* const scales = batch.space.groups.scales + group;
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) {
      const int row = i / kVectors, v = i % kVectors;
      Floats total = load<Floats>(totals.row(row) + v * kLanes);
      MOE_UNROLL
      for (int chain = 0; chain < kChains; chain++) {
        if (chain == 0 || chain < count)
          total = fma(sums[chain * kVectors + v][row], scales[chain * kVectors + v], total);
      }
      store(totals.row(row) + v * kLanes, total);
    }
  }
}

struct Kernels {
  void (*for_rows[kPassRows + 1])(const Batch&);
  float unit;
};

template <class Math, class Codes>
Kernels kernels_of([[maybe_unused]] int chain_chunks) {
  Kernels kernels{{}, Codes::kUnit};
  unrolled<kPassRows>(
      [&](auto index) { kernels.for_rows[index + 1] = multiply_batch<Math, FeedFor<Codes, index + 1>, index + 1>; });
#ifdef MOE_FEEDS_FP16
  if constexpr (Codes::kSteps == 8) {
    if (chain_chunks * kChunkSteps == kShortChainSteps) {
      kernels.for_rows[1] = multiply_batch<Math, FeedFor<Codes, 1>, 1, true>;
      kernels.for_rows[2] = multiply_batch<Math, FeedFor<Codes, 2>, 2, true>;
    }
  }
#endif
  return kernels;
}

template <class Math>
Kernels kernels_for(const Matrix& matrix, int chain_chunks) {
#ifdef MOE_FEEDS_FP16
  if (matrix.data.dtype == DType::kFloat16) return kernels_of<Math, Fp16>(chain_chunks);
  if (matrix.data.dtype == DType::kBfloat16) return kernels_of<Math, Bf16>(chain_chunks);
#endif
  return with_code_decoder(matrix.format, matrix.zeros.data, [&](auto single) {
    return kernels_of<Math, DecoderFor<Math, decltype(single)>>(chain_chunks);
  });
}

// Gathers a scale for each chain. A group that is longer than a block has several chains.
void gather_for_chains(const Matrix& matrix, Range columns, Range chains, int64_t chains_per_group, float unit,
                       GroupScales& to) {
  if (chains_per_group == 1) return to.gather(matrix, columns, chains, kVectors, unit);
  const Range groups{chains.begin / chains_per_group, ceil_div(chains.end, chains_per_group)};
  to.gather(matrix, columns, groups, kVectors, unit);
  for (int64_t group = groups.end - 1, chain = chains.end - 1; chain > chains.begin; chain--) {
    group -= chain < group * chains_per_group;
    const int64_t source = (group - groups.begin) * kVectors, target = (chain - chains.begin) * kVectors;
    for (int v = 0; v < kVectors; v++) {
      to.scales[target + v] = to.scales[source + v];
      to.zeros[target + v] = to.zeros[source + v];
    }
  }
}

}  // namespace

template <class Math>
void stream_codes(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums) {
  constexpr int64_t kChunkDepth = kChunkSteps * Math::kValues;
  const Matrix& matrix = strip.matrix;
  // No second pass has fewer than three rows, so a short kernel always has all the staged rows.
  const int pass_rows = static_cast<int>(ceil_div(rows, ceil_div(rows, kPassRows)));
  // Groups that fit the blocks are powers of two or whole blocks, except one that covers the row.
  const int64_t group = matrix.quantized() ? std::min(matrix.block_columns, matrix.columns) : kDenseSteps;
  int chain_chunks = 1;
  while (chain_chunks < kBlockChunks && chain_chunks * kChunkDepth < group) chain_chunks *= 2;
  const int64_t chain_depth = chain_chunks * kChunkDepth, chains = ceil_div(matrix.columns, chain_depth);
  const int64_t chains_per_group = ceil_div(group, chain_depth);
  const Kernels kernels = kernels_for<Math>(matrix, chain_chunks);
  // Words past the last chain are never used, so a square may run on into the next row. A short chain needs zeros.
  const bool may_run_on = chains * chain_depth == matrix.columns && matrix.data.row_stride >= kVectorBytes;

  if (!matrix.quantized())
    std::fill_n(space.groups.scales, std::min<int64_t>(chains, kBatchGroups) * kVectors, splat(1));

  const auto share_of = [&](const Grid& grid) {
    return matrix.block_rows == 1 && grid.has_contiguous_rows() ? kCodeStreams * grid.row_stride / chains : 0;
  };
  Batch batch{space,
              chain_chunks,
              rows,
              matrix.data.row_stride,
              {nullptr, share_of(matrix.scale)},
              {nullptr, share_of(matrix.zeros)}};
  for (int64_t column = strip.columns.begin; column < strip.columns.end; column += kCodeStreams) {
    const Range columns{column, column + kCodeStreams};
    const bool moves_on = next && columns.end == strip.columns.end;
    const Matrix& ahead = moves_on ? next->matrix : matrix;
    const int64_t ahead_column = moves_on ? next->columns.begin : columns.end;
    const int64_t grid_row = matrix.block_rows == 1 ? ahead_column : 0;
    batch.weights = matrix.data.at(column, 0);
    batch.next = ahead.data.at(ahead_column, 0);
    batch.readable_bytes = batch.stride + (may_run_on && columns.end < matrix.rows ? kVectorBytes : 0);
    batch.scales.first = ahead.quantized() ? ahead.scale.at(grid_row, 0) : batch.next;
    batch.zeros.first = ahead.zeros.at(grid_row, 0);
    for (int64_t first = 0; first < chains; first += kBatchGroups) {
      batch.chains = {first, std::min(first + kBatchGroups, chains)};
      if (matrix.quantized())
        gather_for_chains(matrix, columns, batch.chains, chains_per_group, kernels.unit, space.groups);
      for (int row = 0; row < rows; row += pass_rows) {
        batch.rows = space.staged(0, rows) + row * kBlockSteps;
        batch.sums = {sums.row(row) + (column - strip.columns.begin), sums.stride};
        kernels.for_rows[std::min(pass_rows, rows - row)](batch);
      }
    }
  }
}

template void stream_codes<FloatMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template void stream_codes<PairMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#endif

}  // namespace moe::cpu
