#include "gemm/stream_codes.h"

#include "gemm/panels.h"
#include "gemm/streams.h"

namespace moe::cpu {
namespace {

constexpr int kVectors = kCodeStreams / kLanes;
constexpr int kWordBytes = 4 * kCodeStreams;  // One word of every stream.

// The next streams' scales or zero points, of which a share is prefetched with each chain.
struct GridAhead {
  const char* first;
  int64_t bytes_per_chain;
};

// Up to kBatchGroups chains of some streams. `space` holds a scale for each.
struct Batch {
  Streams streams;
  Workspace& space;
  Range chains;
  int chain_chunks;
  int64_t readable_bytes;  // Of each row. Beyond them, codes are taken as zeros.
  GridAhead scales, zeros;
};

// As many as leave twelve registers for decoding. More than four would run out of pointers.
constexpr int span_chains(int rows) {
  const int fitting = (kRegisters == 32 ? 16 : 4) / (rows * kVectors);
  return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

MOE_INLINE void transpose_codes(const Batch& batch, int64_t word, Words* to) {
  const int64_t stride = batch.streams.bytes, left = batch.readable_bytes - 4 * word;
  for (int v = 0; v < kVectors; v++) {
    const char* const from = batch.streams.weights + v * kLanes * stride + 4 * word;
    if (__builtin_expect(left >= kVectorBytes, 1)) {
      transpose_square<Plain, kVectors>(from, stride, to + v);
    } else {
      transpose_edge<Plain, kVectors>(from, stride, left > 0 ? kLanes : 0, left, to + v);
    }
  }
}

// kWords words of each chain in a span.
template <class Math, class Codes, int kWords, int kChains, int kRows>
MOE_INLINE void multiply_words(const uint32_t* const (&rows)[kChains], int first_step, const Words* words,
                               int64_t chain_words, const Floats* zeros, Floats (&sums)[kChains * kVectors][kRows]) {
  Words raw[kChains * kVectors];
  unrolled<kWords * Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
    MOE_UNROLL
    for (int i = 0; i < kChains * kVectors; i++) {
      const int chain = i / kVectors;
      if (step % Codes::kSteps == 0) {
        raw[i] = opaque(words[(chain * chain_words + step / Codes::kSteps) * kVectors + i % kVectors]);
      }
      const Words operand = Codes::template step<step % Codes::kSteps>(raw[i], zeros[i]);
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        const Words input = Math::broadcast(rows[chain] + row * kBlockSteps + first_step + step);
        sums[i][row] = Math::step(input, operand, sums[i][row]);
      }
    }
  });
}

template <class Math, class Codes, int kRows>
void multiply_batch(const Batch& batch) {
  constexpr int kChains = span_chains(kRows), kChunkWords = kChunkSteps / Codes::kSteps;
  // With more rows, one word is work enough for a turn of the loop, and much quicker to compile.
  constexpr int kWords = kRows > 2 ? 1 : kChunkWords;
  const int64_t chain_steps = batch.chain_chunks * kChunkSteps, chain_words = batch.chain_chunks * kChunkWords;
  // Raw words wait in a ring of one span or one square, whichever is longer. Both are powers of two.
  const int64_t ring_mask = std::max<int64_t>(kChains * chain_words, kLanes) - 1;
  const Range chains = batch.chains;

  // A quarter is fetched while transposing and the rest while multiplying, so that memory is never left idle.
  Pacer ahead{batch.streams.next + chains.begin * chain_words * kWordBytes};
  Floats totals[kRows][kVectors] = {};
  for (int row = 0; chains.begin && row < kRows; row++) {
    std::memcpy(totals[row], batch.streams.sums.row(row), sizeof(totals[row]));
  }
  for (int64_t first = chains.begin, transposed = first * chain_words; first < chains.end; first += kChains) {
    // A span that passes the last chain repeats its rows, and drops those sums.
    const int count = static_cast<int>(std::min<int64_t>(kChains, chains.end - first));
    for (; transposed < (first + count) * chain_words; transposed += kLanes) {
      ahead.fetch<kLanes * kWordBytes / 4>();
      transpose_codes(batch, transposed, batch.space.panel + (transposed & ring_mask) * kVectors);
    }
    const uint32_t* rows[kChains];
    MOE_UNROLL
    for (int i = 0; i < kChains; i++) {
      const uint64_t step = (first + std::min(i, count - 1)) * chain_steps;
      rows[i] = batch.streams.rows + step / kBlockSteps * kRows * kBlockSteps + step % kBlockSteps;
      __builtin_prefetch(batch.scales.first + (first + i) * batch.scales.bytes_per_chain);
    }
    if (Codes::kHasZeros) __builtin_prefetch(batch.zeros.first + first * batch.zeros.bytes_per_chain);

    const int64_t group = (first - chains.begin) * kVectors;
    const Words* words = batch.space.panel + (first * chain_words & ring_mask) * kVectors;
    Floats sums[kChains * kVectors][kRows] = {};
    int step = 0;
    do {
      ahead.fetch<kChains * kWords * kWordBytes * 3 / 4>();
      multiply_words<Math, Codes, kWords>(rows, step, words, chain_words, batch.space.groups.zeros + group, sums);
      words += kWords * kVectors, step += kWords * Codes::kSteps;
    } while (step < chain_steps);

    MOE_UNROLL
    for (int i = 0; i < kChains * kVectors; i++) {
      if (i / kVectors >= count) break;
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        Floats& total = totals[row][i % kVectors];
        total = fma(sums[i][row], batch.space.groups.scales[group + i], total);
      }
    }
  }
  MOE_UNROLL
  for (int row = 0; row < kRows; row++) {
    std::memcpy(batch.streams.sums.row(row), totals[row], sizeof(totals[row]));
  }
}

struct Kernel {
  void (*multiply)(const Batch&);
  float unit;
};

template <class Math>
Kernel kernel_for(const Matrix& matrix, int rows) {
  return with_code_decoder(matrix.format, matrix.zeros.data, [&](auto single) {
    using Codes = DecoderFor<Math, decltype(single)>;
    Kernel kernel{nullptr, Codes::kUnit};
    unrolled<kMostCodeRows>([&](auto index) {
      if (rows == index + 1) kernel.multiply = multiply_batch<Math, Codes, index + 1>;
    });
    return kernel;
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
  const Kernel kernel = kernel_for<Math>(matrix, rows);
  // Groups that fit the blocks are powers of two or whole blocks, except one that covers the row.
  const int64_t group = std::min(matrix.block_columns, matrix.columns);
  int chain_chunks = 1;
  while (chain_chunks < kBlockChunks && chain_chunks * kChunkDepth < group) chain_chunks *= 2;
  const int64_t chain_depth = chain_chunks * kChunkDepth, chains = ceil_div(matrix.columns, chain_depth);
  const int64_t chains_per_group = ceil_div(group, chain_depth);
  // Words past the last chain are never used, so a square may run on into the next row. A short chain needs zeros.
  const bool may_run_on = chains * chain_depth == matrix.columns && matrix.data.row_stride >= kVectorBytes;

  const auto share_of = [&](const Grid& grid) {
    return matrix.block_rows == 1 && grid.has_contiguous_rows() ? kCodeStreams * grid.row_stride / chains : 0;
  };
  Batch batch{{}, space, {}, chain_chunks, 0, {nullptr, share_of(matrix.scale)}, {nullptr, share_of(matrix.zeros)}};
  const auto multiply = [&](const Streams& streams, int64_t column, const Matrix& ahead, int64_t ahead_column) {
    const Range columns{column, column + kCodeStreams};
    const int64_t grid_row = matrix.block_rows == 1 ? ahead_column : 0;
    batch.streams = streams;
    batch.readable_bytes = streams.bytes + (may_run_on && columns.end < matrix.rows ? kVectorBytes : 0);
    batch.scales.first = ahead.scale.at(grid_row, 0);
    batch.zeros.first = ahead.zeros.at(grid_row, 0);
    for (int64_t first = 0; first < chains; first += kBatchGroups) {
      batch.chains = {first, std::min(first + kBatchGroups, chains)};
      gather_for_chains(matrix, columns, batch.chains, chains_per_group, kernel.unit, space.groups);
      kernel.multiply(batch);
    }
  };
  for_streams<kCodeStreams>(strip, next, space.staged(0, rows), sums, multiply);
}

template void stream_codes<FloatMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template void stream_codes<PairMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#endif

}  // namespace moe::cpu
