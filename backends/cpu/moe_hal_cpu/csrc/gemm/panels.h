// Packing a block of weights into a panel: kTileVectors vectors for each word of depth, one lane to a column.
#pragma once

#include <algorithm>

#include "gemm/matrix.h"
#include "gemm/prefetch.h"
#include "threads.h"

namespace moe::cpu {

template <class Codes, int kVectors = kTileVectors>
MOE_INLINE void transpose_square(const char* from, int64_t stride, Words* to) {
  if constexpr (Codes::kSteps == 1) return load_transposed(from, stride, to, kVectors);
  Words words[kLanes];
  load_transposed(from, stride, words, 1);
  MOE_UNROLL
  for (int word = 0; word < kLanes; word++) {
    unrolled<Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
      to[(word * Codes::kSteps + step) * kVectors] = Codes::template step<step>(words[word], Floats{});
    });
  }
}

// A square at an edge of the matrix. What it lacks reads as zero.
template <class Codes, int kVectors = kTileVectors>
__attribute__((noinline)) void transpose_edge(const char* from, int64_t stride, int64_t rows, int64_t bytes,
                                              Words* to) {
  Words padded[kLanes] = {};
  for (int64_t row = 0; row < std::min<int64_t>(rows, kLanes); row++) {
    std::memcpy(padded + row, from + row * stride, std::min<int64_t>(bytes, kVectorBytes));
  }
  transpose_square<Codes, kVectors>(reinterpret_cast<char*>(padded), kVectorBytes, to);
}

// How often transposing this many bytes of each row ticks the prefetcher.
constexpr int64_t transposing_ticks(int64_t bytes) { return kTileVectors * bytes / kCacheLine; }

// Transposes and decodes the words of up to kTileColumns rows, `bytes` of each.
template <class Codes>
void transpose_words(const char* from, int64_t stride, int64_t rows, int64_t bytes, Words* panel,
                     Prefetcher& prefetcher) {
  constexpr int kSquareVectors = kLanes * Codes::kSteps * kTileVectors;
  for (int v = 0; v < kTileVectors; v++, rows -= kLanes) {
    const char* square = rows > 0 ? from + v * kLanes * stride : from;
    const char *const end = square + bytes, *const whole_end = square + (rows < kLanes ? 0 : bytes & -kCacheLine);
    Words* to = panel + v;
    while (square < whole_end) {
      prefetcher.tick();
      MOE_UNROLL
      for (int i = 0; i < kCacheLine / kVectorBytes; i++, square += kVectorBytes, to += kSquareVectors) {
        transpose_square<Codes>(square, stride, to);
      }
    }
    for (; square < end; square += kVectorBytes, to += kSquareVectors) {
      transpose_edge<Codes>(square, stride, rows, end - square, to);
    }
  }
}

// Writes `count` elements as Math's words, then zeros up to a whole vector and a whole chunk.
template <class Math>
MOE_INLINE void write_words(Line from, int64_t count, uint32_t* words) {
  constexpr int64_t kBytes = bytes_of(Math::kDType), kUnit = 4 * std::max(kLanes, kChunkSteps);
  char* const to = reinterpret_cast<char*>(words);
  if (count * kBytes % kUnit) std::memset(to + count * kBytes / kUnit * kUnit, 0, kUnit);
  int64_t index = 0;
  if (from.dtype == Math::kDType && from.stride == 1) {
    for (; (count - index) * kBytes >= kVectorBytes; index += kVectorBytes / kBytes) {
      store(to + index * kBytes, load<Words>(from.data + index * kBytes));
    }
  } else if (from.stride == 1) {
    with_float_dtype(from.dtype, [&](auto dtype) __attribute__((always_inline)) {
      for (; index + kLanes <= count; index += kLanes) {
        Line::write_vector(Math::kDType, to + index * kBytes,
                           Line::read_vector(dtype, from.data + index * bytes_of(dtype)));
      }
    });
  }
  for (; index < count; index += kLanes) {
    Line::write_vector(Math::kDType, to + index * kBytes, from.read(index, lanes_for(count - index)));
  }
}

// A decoded panel from a matrix that is summed along its rows, in any layout. `spare` has room for a panel.
template <class Math>
void gather_along_rows(const Matrix& matrix, Range columns, Range depth, Words* panel, Words* spare,
                       Prefetcher& prefetcher) {
  uint32_t* const words = reinterpret_cast<uint32_t*>(spare);
  for (int64_t i = 0; i < columns.size(); i++) {
    float values[kBlockSteps * Math::kValues];
    matrix.read_values(columns.begin + i, depth.begin, depth.size(), values);
    write_words<Math>(Line::of_floats(values), depth.size(), words + i * kBlockSteps);
  }
  const int64_t steps = round_up(ceil_div(depth.size(), Math::kValues), std::max(kLanes, kChunkSteps));
  transpose_words<Plain>(reinterpret_cast<char*>(words), 4 * kBlockSteps, columns.size(), 4 * steps, panel, prefetcher);
}

// One step's operands, from read(i, v): vector v of the step's i-th row, as fp32.
template <class Math, bool kExact, int kVectors = kTileVectors, class Read>
MOE_INLINE void write_step(Words* to, Read read) {
  MOE_UNROLL
  for (int v = 0; v < kVectors; v++) {
    if constexpr (Math::kValues == 1) {
      to[v] = Words(read(0, v));
    } else if constexpr (kExact) {
      to[v] = Words(read(0, v)) >> 16 | Words(read(1, v));
    } else {
      to[v] = Math::pair(round_to_bf16(read(0, v)), round_to_bf16(read(1, v)));
    }
  }
}

template <class Math, DType kDType>
void copy_whole_steps(const char* from, int64_t stride, int64_t steps, Words* panel, Prefetcher& prefetcher) {
  for (int64_t step = 0; step < steps; step++, from += Math::kValues * stride) {
    if (step % kChunkSteps == 0) prefetcher.tick();
    write_step<Math, true>(panel + step * kTileVectors, [&](int i, int v) __attribute__((always_inline)) {
      return Line::read_vector(kDType, from + i * stride + v * kLanes * bytes_of(kDType));
    });
  }
}

// A panel from a matrix that is summed down its columns. Only dense ones are quick.
template <class Math>
void gather_down_columns(const Matrix& matrix, Range columns, Range depth, Words* panel, Prefetcher& prefetcher) {
  int64_t step = 0;
  if (!matrix.quantized() && matrix.data.has_contiguous_rows() && columns.size() == kTileColumns) {
    step = depth.size() / Math::kValues;
    with_float_dtype(matrix.data.dtype, [&](auto dtype) {
      copy_whole_steps<Math, dtype>(matrix.data.at(depth.begin, columns.begin), matrix.data.row_stride, step, panel,
                                    prefetcher);
    });
  }
  for (; step * Math::kValues < depth.size(); step++) {
    if (step % kChunkSteps == 0) prefetcher.tick();
    Floats values[Math::kValues][kTileVectors] = {};
    for (int64_t i = 0, row = depth.begin + step * Math::kValues; i < Math::kValues && row < depth.end; i++, row++) {
      matrix.read_values(row, columns.begin, columns.size(), reinterpret_cast<float*>(values[i]));
    }
    write_step<Math, false>(panel + step * kTileVectors, [&](int i, int v) { return values[i][v]; });
  }
  std::fill(panel + step * kTileVectors, panel + round_up(step, kChunkSteps) * kTileVectors, Words{});
}

}  // namespace moe::cpu
