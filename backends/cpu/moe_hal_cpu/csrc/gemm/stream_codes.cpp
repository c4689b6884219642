#include "gemm/stream_codes.h"

#include "gemm/spans.h"

namespace moe::cpu {
namespace {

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
  if (chains_per_group == 1) return to.gather(matrix, columns, chains, kCodeVectors, unit);
  const Range groups{chains.begin / chains_per_group, ceil_div(chains.end, chains_per_group)};
  to.gather(matrix, columns, groups, kCodeVectors, unit);
  for (int64_t group = groups.end - 1, chain = chains.end - 1; chain > chains.begin; chain--) {
    group -= chain < group * chains_per_group;
    const int64_t source = (group - groups.begin) * kCodeVectors, target = (chain - chains.begin) * kCodeVectors;
    for (int v = 0; v < kCodeVectors; v++) {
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

  if (!matrix.quantized()) std::fill_n(space.groups.scales, kBatchGroups * kCodeVectors, splat(1));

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
      if (matrix.quantized()) {
        gather_for_chains(matrix, columns, batch.chains, chains_per_group, kernels.unit, space.groups);
      }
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
