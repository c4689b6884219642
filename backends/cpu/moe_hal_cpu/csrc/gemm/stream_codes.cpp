#include "gemm/stream_codes.h"

#include "gemm/stream_microkernel.h"

namespace moe::cpu {
namespace {

struct Kernels {
  void (*for_rows[kPassRows + 1])(const StreamArgs&);
  float unit;
};

template <class Math, class Codes>
Kernels kernels_of([[maybe_unused]] int segment_chunks) {
  Kernels kernels{{}, Codes::kUnit};
  unrolled<kPassRows>([&](auto index) {
    kernels.for_rows[index + 1] = multiply_streams<Math, PackerFor<Codes, index + 1>, index + 1>;
  });
#ifdef MOE_PACKS_FP16
  if constexpr (Codes::kSteps == 8) {
    if (segment_chunks * kChunkSteps == kShortSegmentSteps) {
      kernels.for_rows[1] = multiply_streams<Math, PackerFor<Codes, 1>, 1, true>;
      kernels.for_rows[2] = multiply_streams<Math, PackerFor<Codes, 2>, 2, true>;
    }
  }
#endif
  return kernels;
}

template <class Math>
Kernels kernels_for(const Matrix& matrix, int segment_chunks) {
#ifdef MOE_PACKS_FP16
  if (matrix.data.dtype == DType::kFloat16) return kernels_of<Math, Fp16>(segment_chunks);
  if (matrix.data.dtype == DType::kBfloat16) return kernels_of<Math, Bf16>(segment_chunks);
#endif
  return with_code_decoder_for<Math>(matrix.format, matrix.zeros.data,
                                     [&](auto codes) { return kernels_of<Math, decltype(codes)>(segment_chunks); });
}

}  // namespace

template <class Math>
void stream_codes(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums) {
  constexpr int64_t kChunkDepth = kChunkSteps * Math::kValues;
  const Matrix& matrix = strip.matrix;
  // Two passes share the rows evenly. So the kShort kernels, which take one or two rows, always get the whole input.
  const int pass_rows = static_cast<int>(ceil_div(rows, ceil_div(rows, kPassRows)));
  const int segment_chunks = segment_steps<Math>(matrix) / kChunkSteps;
  const int64_t segment_depth = segment_chunks * kChunkDepth, segments = ceil_div(matrix.columns, segment_depth);
  const Kernels kernels = kernels_for<Math>(matrix, segment_chunks);
  // If the last segment is whole, words past it are never used, so a square may read on into the next weight rows.
  // Otherwise they are multiplied, and must be zeros.
  const bool may_overread = segments * segment_depth == matrix.columns;

  if (!matrix.quantized()) std::fill_n(space.groups.scales, kBatchGroups * kCodeVectors, splat(1));

  const auto bytes_per_segment = [&](const Grid& grid) {
    return matrix.block_rows == 1 && grid.has_contiguous_rows() ? kCodeStreams * grid.row_stride / segments : 0;
  };
  StreamArgs args{space,
                  segment_chunks,
                  rows,
                  matrix.data.row_stride,
                  {nullptr, bytes_per_segment(matrix.scale)},
                  {nullptr, bytes_per_segment(matrix.zeros)}};
  for (int64_t column = strip.columns.begin; column < strip.columns.end; column += kCodeStreams) {
    const Range columns{column, column + kCodeStreams};
    const bool ends_strip = next && columns.end == strip.columns.end;
    const Matrix& ahead = ends_strip ? next->matrix : matrix;
    const int64_t ahead_column = ends_strip ? next->columns.begin : columns.end;
    const int64_t grid_row = matrix.block_rows == 1 ? ahead_column : 0;
    args.weights = matrix.data.at(column, 0);
    args.next = ahead.data.at(ahead_column, 0);
    args.readable_bytes = args.stride * (1 + (may_overread ? matrix.rows - columns.end : 0));
    args.scales.first = ahead.quantized() ? ahead.scale.at(grid_row, 0) : args.next;
    args.zeros.first = ahead.zeros.at(grid_row, 0);
    for (int64_t first = 0; first < segments; first += kBatchGroups) {
      args.segments = {first, std::min(first + kBatchGroups, segments)};
      if (matrix.quantized()) {
        space.groups.gather_segments(matrix, columns, args.segments, segment_depth, kCodeVectors, kernels.unit);
      }
      for (int row = 0; row < rows; row += pass_rows) {
        args.rows = space.packed_input(0, rows) + row * kBlockSteps;
        args.sums = {sums.row(row) + (column - strip.columns.begin), sums.stride};
        kernels.for_rows[std::min(pass_rows, rows - row)](args);
      }
    }
  }
}

template void stream_codes<FloatMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template void stream_codes<PairMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#endif

}  // namespace moe::cpu
