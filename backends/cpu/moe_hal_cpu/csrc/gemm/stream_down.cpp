#include "gemm/stream_down.h"

#include "gemm/panels.h"
#include "gemm/tile.h"

namespace moe::cpu {
namespace {

// Some depth, at most a chunk of it, across some columns.
struct Slice {
  const char* weights;
  int64_t stride, depth, columns;
  const uint32_t* rows;  // Staged.
  Floats* sums;          // The unfinished chains, tile by tile.
};

template <class Math, DType kDType, int kRows>
void add_slice(const Slice slice) {
  constexpr int kBytes = bytes_of(kDType), kVectors = vectors_for(kRows);
  const int64_t ahead = kChunkSteps * Math::kValues * slice.stride;
  Floats* waiting = slice.sums;
  for (int64_t column = 0; column < slice.columns; column += kVectors * kLanes, waiting += kRows * kVectors) {
    Floats sums[kRows * kVectors];
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) sums[i] = waiting[i];
    const char* from = slice.weights + column * kBytes;
    const uint32_t* inputs = slice.rows;
    for (int64_t left = slice.depth; left > 0; left -= Math::kValues, from += Math::kValues * slice.stride, inputs++) {
      MOE_UNROLL
      for (int i = 0; i < Math::kValues; i++) {
        MOE_UNROLL
        for (int byte = 0; byte < kVectors * kLanes * kBytes; byte += kCacheLine) {
          __builtin_prefetch(from + i * slice.stride + ahead + byte);
        }
      }
      Words operands[kVectors];
      write_step<Math, true, kVectors>(operands, [&](int i, int v) __attribute__((always_inline)) {
        return i == 0 || left > 1 ? Line::read_vector(kDType, from + i * slice.stride + v * kLanes * kBytes) : Floats{};
      });
      MOE_UNROLL
      for (int i = 0; i < kRows * kVectors; i++) {
        sums[i] = Math::step(Math::broadcast(inputs + i / kVectors * kBlockSteps), operands[i % kVectors], sums[i]);
      }
    }
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++) waiting[i] = sums[i];
  }
}

// Adds the finished chains to the totals, and empties them.
template <int kRows>
void end_chains(Floats* waiting, int64_t columns, Sums totals, bool first) {
  constexpr int kVectors = vectors_for(kRows);
  for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; i++, waiting++) {
      float* const total = totals.row(i / kVectors) + column + i % kVectors * kLanes;
      store(total, std::exchange(*waiting, Floats{}) + (first ? Floats{} : load<Floats>(total)));
    }
  }
}

template <class Math, DType kDType, int kRows>
void multiply_strip(Workspace& space, const Strip& strip, Sums sums) {
  constexpr int64_t kChunkDepth = kChunkSteps * Math::kValues, kChainDepth = kDenseSteps * Math::kValues;
  constexpr int64_t kWidest = kPanelVectors / kRows / kTileVectors * kTileColumns;
  const Matrix& matrix = strip.matrix;
  Floats* const waiting = reinterpret_cast<Floats*>(space.panel);
  for (int64_t column = 0; column < strip.columns.size(); column += kWidest) {
    const int64_t columns = std::min(kWidest, strip.columns.size() - column);
    std::fill_n(waiting, kRows * columns / kLanes, Floats{});
    for (int64_t first = 0; first < matrix.rows; first += kChunkDepth) {
      const int64_t end = std::min(first + kChunkDepth, matrix.rows);
      add_slice<Math, kDType, kRows>({matrix.data.at(first, strip.columns.begin + column), matrix.data.row_stride,
                                      end - first, columns,
                                      space.staged(0, kRows) + staged_offset(first / Math::kValues, kRows), waiting});
      if (end % kChainDepth == 0 || end == matrix.rows) {
        end_chains<kRows>(waiting, columns, {sums.data + column, sums.stride}, first < kChainDepth);
      }
    }
  }
}

}  // namespace

template <class Math>
void stream_down(Workspace& space, int rows, const Strip& strip, const Strip*, Sums sums) {
  with_float_dtype(strip.matrix.data.dtype, [&](auto dtype) {
    constexpr DType kDType = Math::kValues == 1 ? decltype(dtype)::value : Math::kDType;
    unrolled<kMostDownRows>([&](auto index) {
      if (rows == index + 1) multiply_strip<Math, kDType, index + 1>(space, strip, sums);
    });
  });
}

template void stream_down<FloatMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template void stream_down<PairMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#endif

}  // namespace moe::cpu
