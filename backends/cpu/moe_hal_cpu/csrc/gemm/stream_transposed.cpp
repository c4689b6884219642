#include "gemm/stream_transposed.h"

#include "gemm/microkernel.h"
#include "gemm/panels.h"
#include "gemm/summation.h"

namespace moe::cpu {
namespace {

// Up to a chunk of the depth, across some of the strip's columns.
struct ChunkArgs {
  const char* weights;
  int64_t stride, depth, columns;
  const uint32_t* rows;  // The packed input.
  Floats* sums;          // The partial sums, tile by tile.
};

template <class Math, DType kDType, int kRows>
void multiply_chunk_rows(const ChunkArgs args) {
  constexpr int kBytes = bytes_of(kDType), kVectors = vectors_for(kRows);
  const int64_t ahead = kChunkSteps * Math::kValues * args.stride;
  Floats* partials = args.sums;
  for (int64_t column = 0; column < args.columns; column += kVectors * kLanes, partials += kRows * kVectors) {
    Floats sums[kRows * kVectors];
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) sums[i] = partials[i];
    const char* from = args.weights + column * kBytes;
    const uint32_t* inputs = args.rows;
    for (int64_t left = args.depth; left > 0; left -= Math::kValues, from += Math::kValues * args.stride, inputs++) {
      MOE_UNROLL
      for (int i = 0; i < Math::kValues; i++) {
        MOE_UNROLL
        for (int byte = 0; byte < kVectors * kLanes * kBytes; byte += kCacheLine) {
          __builtin_prefetch(from + i * args.stride + ahead + byte);
        }
      }
      Words operands[kVectors];
      write_step<Math, true, kVectors>(operands, [&](int i, int v) __attribute__((always_inline)) {
        return i == 0 || left > 1 ? Line::read_vector(kDType, from + i * args.stride + v * kLanes * kBytes) : Floats{};
      });
      MOE_UNROLL
      for (int i = 0; i < kRows * kVectors; i++) {
        sums[i] = Math::step(Math::broadcast(inputs + i / kVectors * kBlockSteps), operands[i % kVectors], sums[i]);
      }
    }
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) partials[i] = sums[i];
  }
}

// Ends a segment: adds its partial sums to the totals, and clears them.
template <int kRows>
void add_partial_sums(Floats* partials, int64_t columns, Sums totals, bool first) {
  constexpr int kVectors = vectors_for(kRows);
  for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++, partials++) {
      float* const total = totals.row(i / kVectors) + column + i % kVectors * kLanes;
      const Floats partial = std::exchange(*partials, Floats{});
      store(total, add_partial(first ? Floats{} : load<Floats>(total), partial));
    }
  }
}

template <class Math, DType kDType, int kRows>
void multiply_strip(Workspace& space, const Strip& strip, Sums sums) {
  constexpr int64_t kChunkDepth = kChunkSteps * Math::kValues, kSegmentDepth = kDenseSegmentSteps * Math::kValues;
  constexpr int64_t kWidest = kPanelVectors / kRows / kTileVectors * kTileColumns;
  const Matrix& matrix = strip.matrix;
  Floats* const partials = reinterpret_cast<Floats*>(space.panel);
  for (int64_t column = 0; column < strip.columns.size(); column += kWidest) {
    const int64_t columns = std::min(kWidest, strip.columns.size() - column);
    std::fill_n(partials, kRows * columns / kLanes, Floats{});
    for (int64_t first = 0; first < matrix.rows; first += kChunkDepth) {
      const int64_t end = std::min(first + kChunkDepth, matrix.rows);
      multiply_chunk_rows<Math, kDType, kRows>(
          {matrix.data.at(first, strip.columns.begin + column), matrix.data.row_stride, end - first, columns,
           space.packed_input(0, kRows) + input_offset(first / Math::kValues, kRows), partials});
      if (end % kSegmentDepth == 0 || end == matrix.rows) {
        add_partial_sums<kRows>(partials, columns, {sums.data + column, sums.stride}, first < kSegmentDepth);
      }
    }
  }
}

}  // namespace

template <class Math>
void stream_transposed(Workspace& space, int rows, const Strip& strip, const Strip*, Sums sums) {
  with_float_dtype(strip.matrix.data.dtype, [&](auto dtype) {
    constexpr DType kDType = Math::kValues == 1 ? decltype(dtype)::value : Math::kDType;
    unrolled<kMostTransposedRows>([&](auto index) {
      if (rows == index + 1) multiply_strip<Math, kDType, index + 1>(space, strip, sums);
    });
  });
}

template void stream_transposed<FloatMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template void stream_transposed<PairMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#endif

}  // namespace moe::cpu
