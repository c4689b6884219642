#include "gemm/stream_dense.h"

#include "gemm/prefetch.h"
#include "gemm/summation.h"

namespace moe::cpu {
namespace {

constexpr int kVectors = kDenseStreams / kLanes;
// How far ahead of its use a stream is prefetched.
constexpr int kLeadBytes = 256;

// The current weight row of every stream.
struct StreamRows {
  const char* weights;
  int64_t stride;        // From one stream to the next.
  int64_t bytes;         // Of each row.
  const uint32_t* rows;  // The packed input.
  Floats* totals;        // kVectors for each input row.
};

// Prefetches a line of each stream in rotation, as fast as squares are read.
class RoundRobinPrefetcher {
 public:
  RoundRobinPrefetcher(const char* first, int64_t stride) : first_(first), stride_(stride) {}

  MOE_INLINE void fetch_square() {
    const char* const line = first_ + fetched_ % kDenseStreams * stride_ + fetched_ / kDenseStreams * kCacheLine;
    MOE_UNROLL
    for (int i = 0; i < kSquareLines; i++) __builtin_prefetch(line + i * stride_);
    fetched_ += kSquareLines;
  }

 private:
  static constexpr int kSquareLines = kLanes * kVectorBytes / kCacheLine;

  const char* first_;
  int64_t stride_;
  uint64_t fetched_ = 0;
};

template <class Math, class Codes, int kRows>
MOE_INLINE void multiply_square(const char* weights, int64_t stride, const uint32_t* rows, Floats (&sums)[kRows]) {
  for_transposed(weights, stride, [&](int word, Words raw) __attribute__((always_inline)) {
    unrolled<Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
      const Words operand = Codes::template step<step>(raw, Floats{});
      MOE_UNROLL
      for (int row = 0; row < kRows; row++) {
        const Words input = Math::broadcast(rows + row * kBlockSteps + word * Codes::kSteps + step);
        sums[row] = Math::step(input, operand, sums[row]);
      }
    });
  });
}

// Multiplies kSegments segments of `steps` steps from `first_step` on, side by side.
template <class Math, class Codes, int kRows, int kSegments>
MOE_INLINE void multiply_segments(const StreamRows& streams, int64_t first_step, int64_t steps,
                                  RoundRobinPrefetcher& prefetcher) {
  constexpr int kStepBytes = 4 / Codes::kSteps;
  const char* weights = streams.weights + first_step * kStepBytes;
  const char* const end = weights + steps * kStepBytes;
  const uint32_t* rows = streams.rows + input_offset(first_step, kRows);
  Floats sums[kSegments * kVectors][kRows] = {};
  for (; weights < end; weights += kVectorBytes, rows += kLanes * Codes::kSteps) {
    MOE_UNROLL
    for (int i = 0; i < kSegments * kVectors; i++) {
      const int step = i / kVectors * kDenseSegmentSteps;
      prefetcher.fetch_square();
      multiply_square<Math, Codes>(weights + i % kVectors * kLanes * streams.stride + step * kStepBytes, streams.stride,
                                   rows + input_offset(step, kRows), sums[i]);
    }
  }
  MOE_UNROLL
  for (int i = 0; i < kSegments * kVectors; i++) {
    MOE_UNROLL
    for (int row = 0; row < kRows; row++) {
      Floats& total = streams.totals[row * kVectors + i % kVectors];
      total = add_partial(first_step == 0 && i < kVectors ? Floats{} : total, sums[i][row]);
    }
  }
}

template <class Math, class Codes, int kRows>
void multiply_stream_rows(const StreamRows streams) {
  // With 16-bit weights and few sums, each multiplication waits for the one before. A second segment fills that time.
  constexpr int kSegments = Codes::kSteps > 1 && kRows * kVectors <= 4 ? 2 : 1;
  const int64_t steps = streams.bytes * Codes::kSteps / 4;
  RoundRobinPrefetcher prefetcher(
      streams.weights + (kSegments - 1) * kDenseSegmentSteps * 4 / Codes::kSteps + kLeadBytes, streams.stride);
  int64_t step = 0;
  if constexpr (kSegments > 1) {
    for (; step + kSegments * kDenseSegmentSteps <= steps; step += kSegments * kDenseSegmentSteps) {
      multiply_segments<Math, Codes, kRows, kSegments>(streams, step, kDenseSegmentSteps, prefetcher);
    }
  }
  for (; step < steps; step += kDenseSegmentSteps) {
    multiply_segments<Math, Codes, kRows, 1>(streams, step, std::min<int64_t>(kDenseSegmentSteps, steps - step),
                                             prefetcher);
  }
}

using Kernel = void (*)(StreamRows);

template <class Math>
Kernel kernel_for(DType dtype, int rows) {
  Kernel kernel = nullptr;
  with_dense_decoder<Math>(dtype, [&](auto codes) {
    unrolled<kMostDenseRows>([&](auto index) {
      if (rows == index + 1) kernel = multiply_stream_rows<Math, decltype(codes), index + 1>;
    });
  });
  return kernel;
}

void prefetch_heads(const Strip& strip) {
  for (int stream = 0; stream < kDenseStreams; stream++) {
    const char* const head =
        strip.matrix.data.at(strip.columns.begin + strip.columns.size() / kDenseStreams * stream, 0);
    for (int byte = 0; byte < kLeadBytes; byte += kCacheLine) __builtin_prefetch(head + byte);
  }
}

}  // namespace

template <class Math>
void stream_dense(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums) {
  const Matrix& matrix = strip.matrix;
  const Kernel multiply = kernel_for<Math>(matrix.data.dtype, rows);
  const int64_t stream_length = strip.columns.size() / kDenseStreams;
  Floats totals[kMostDenseRows * kVectors];
  for (int64_t position = 0; position < stream_length; position++) {
    if (next && position == stream_length - 1) prefetch_heads(*next);
    multiply({matrix.data.at(strip.columns.begin + position, 0), stream_length * matrix.data.row_stride,
              matrix.bytes_for(matrix.columns), space.packed_input(0, rows), totals});
    for (int row = 0; row < rows; row++) {
      const float* const found = reinterpret_cast<float*>(totals + row * kVectors);
      MOE_UNROLL
      for (int stream = 0; stream < kDenseStreams; stream++)
        sums.row(row)[stream * stream_length + position] = found[stream];
    }
  }
}

template void stream_dense<FloatMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template void stream_dense<PairMath>(Workspace&, int, const Strip&, const Strip*, Sums);
#endif

}  // namespace moe::cpu
