#include "gemm/stream_codes.h"

#include "gemm/prefetch.h"

namespace moe::cpu {
namespace {

constexpr int kVectors = kCodeVectors;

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

// Where each chain of a span starts, from the span's start.
template <int kChains>
struct ChainStarts {
  int64_t staged[kChains], ring[kChains];
};

// kSteps steps of each chain in a span.
template <class Math, class Feed, int kSteps, int kChains, int kRows>
MOE_INLINE void multiply_steps(const uint32_t* rows, const char* ring, const ChainStarts<kChains>& starts,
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

template <class Math, class Feed, int kRows>
void multiply_batch(const Batch& batch) {
  constexpr int kChains = Feed::span_chains(kRows), kSteps = Feed::unrolled_steps(kRows);
  constexpr int kStepBytes = kCodeStreams * kVectorBytes / Feed::kSquareSteps;
  const uint64_t chain_steps = batch.chain_chunks * kChunkSteps;
  // The ring holds one span or one square, whichever is longer. Both are powers of two.
  const uint64_t ring_mask = std::max<uint64_t>(kChains * chain_steps, Feed::kSquareSteps) - 1;
  const auto in_ring = [&](uint64_t step) {
    return reinterpret_cast<char*>(batch.space.panel) + Feed::offset(step & ring_mask);
  };
  const auto starts_of = [&](int count) {
    ChainStarts<kChains> starts{};
    MOE_UNROLL
    for (int i = 1; i < kChains; i++) {
      starts.staged[i] = i < count ? staged_offset(i * chain_steps, batch.staged_rows) : 0;
      starts.ring[i] = i < count ? Feed::offset(i * chain_steps) : 0;
    }
    return starts;
  };
  ChainStarts<kChains> starts = starts_of(kChains);
  const Range chains = batch.chains;

  // Some is fetched while feeding and the rest while multiplying, so that memory is never left idle.
  Pacer ahead{batch.next + chains.begin * chain_steps * kStepBytes};
  const Sums totals = batch.sums;
  for (int row = 0; !chains.begin && row < kRows; row++) {
    MOE_UNROLL
    for (int v = 0; v < kVectors; v++) store(totals.row(row) + v * kLanes, Floats{});
  }
  for (int64_t first = chains.begin; first < chains.end; first += kChains) {
    // A span that passes the last chain repeats its first, and drops those sums.
    const int count = static_cast<int>(std::min<int64_t>(kChains, chains.end - first));
    if (__builtin_expect(count < kChains, 0)) starts = starts_of(count);
    if (const uint64_t step = first * chain_steps; step % Feed::kSquareSteps == 0) {
      Words* const to = reinterpret_cast<Words*>(in_ring(step));
      if constexpr (Feed::kDecodes) {
        ahead = put_squares_apart<Feed>(batch, step, step + count * chain_steps, to, ahead);
      } else {
        ahead = put_squares<Feed>(batch, step, step + count * chain_steps, to, ahead);
      }
    }
    MOE_UNROLL
    for (int i = 0; i < kChains; i += 2)
      __builtin_prefetch(batch.scales.first + (first + i) * batch.scales.bytes_per_chain);
    if (Feed::kHasZeros) __builtin_prefetch(batch.zeros.first + first * batch.zeros.bytes_per_chain);

    const uint32_t* const rows = batch.rows + staged_offset(first * chain_steps, batch.staged_rows);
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
Kernels kernels_of() {
  Kernels kernels{{}, Codes::kUnit};
  unrolled<kPassRows>(
      [&](auto index) { kernels.for_rows[index + 1] = multiply_batch<Math, FeedFor<Codes, index + 1>, index + 1>; });
  return kernels;
}

template <class Math>
Kernels kernels_for(const Matrix& matrix) {
#ifdef MOE_FEEDS_FP16
  if (!matrix.quantized())
    return matrix.data.dtype == DType::kFloat16 ? kernels_of<Math, Fp16>() : kernels_of<Math, Bf16>();
#endif
  return with_code_decoder(matrix.format, matrix.zeros.data,
                           [](auto single) { return kernels_of<Math, DecoderFor<Math, decltype(single)>>(); });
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
  const Kernels kernels = kernels_for<Math>(matrix);
  const int pass_rows = static_cast<int>(ceil_div(rows, ceil_div(rows, kPassRows)));
  // Groups that fit the blocks are powers of two or whole blocks, except one that covers the row.
  const int64_t group = matrix.quantized() ? std::min(matrix.block_columns, matrix.columns) : kDenseSteps;
  int chain_chunks = 1;
  while (chain_chunks < kBlockChunks && chain_chunks * kChunkDepth < group) chain_chunks *= 2;
  const int64_t chain_depth = chain_chunks * kChunkDepth, chains = ceil_div(matrix.columns, chain_depth);
  const int64_t chains_per_group = ceil_div(group, chain_depth);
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
