// Laying a block of weights out as a panel: kTileVectors vectors for each word of depth, one lane to a column.
#pragma once

#include <algorithm>

#include "gemm/matrix.h"
#include "gemm/prefetch.h"
#include "threads.h"

namespace moe::cpu {

constexpr int kPanelVectors = kBlockSteps * kTileVectors;

// Transposes the raw words of up to kTileColumns rows, `bytes` of each. What is missing from a square reads as zero.
inline void transpose_words(const char* from, int64_t stride, int64_t rows, int64_t bytes, Words* panel,
                            Prefetcher& ahead) {
  for (int v = 0; v < kTileVectors; v++) {
    const int64_t height = std::clamp<int64_t>(rows - v * kLanes, 0, kLanes);
    Words* to = panel + v;
    for (int64_t byte = 0; byte < bytes; byte += kVectorBytes, to += kLanes * kTileVectors) {
      ahead.tick();
      if (height == kLanes && byte + kVectorBytes <= bytes) {
        load_transposed(from + v * kLanes * stride + byte, stride, to, kTileVectors);
        continue;
      }
      char square[kLanes][kVectorBytes] = {};
      for (int row = 0; row < height; row++) {
        const char* part = from + (v * kLanes + row) * stride + byte;
        std::memcpy(square[row], part, std::min<int64_t>(bytes - byte, kVectorBytes));
      }
      load_transposed(square[0], kVectorBytes, to, kTileVectors);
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
  }
  for (; index < count; index += kLanes) {
    Line::write_vector(Math::kDType, to + index * kBytes, from.read(index, lanes_for(count - index)));
  }
}

// A decoded panel from a matrix that is summed along its rows, in any layout. `spare` has room for a panel.
template <class Math>
void gather_along_rows(const Matrix& matrix, Range columns, Range depth, Words* panel, Words* spare,
                       Prefetcher& ahead) {
  uint32_t* const words = reinterpret_cast<uint32_t*>(spare);
  for (int64_t i = 0; i < columns.size(); i++) {
    float values[kBlockSteps * Math::kValues];
    matrix.read_values(columns.begin + i, depth.begin, depth.size(), values);
    write_words<Math>(Line::of_floats(values), depth.size(), words + i * kBlockSteps);
  }
  const int64_t steps = round_up(ceil_div(depth.size(), Math::kValues), std::max(kLanes, kChunkSteps));
  transpose_words(reinterpret_cast<char*>(words), 4 * kBlockSteps, columns.size(), 4 * steps, panel, ahead);
}

// One step's operands, from read(i, v): vector v of the step's i-th row, as fp32.
template <class Math, bool kExact, class Read>
MOE_INLINE void write_step(Words* to, Read read) {
  MOE_UNROLL
  for (int v = 0; v < kTileVectors; v++) {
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
void copy_whole_steps(const char* from, int64_t stride, int64_t steps, Words* panel, Prefetcher& ahead) {
  for (int64_t step = 0; step < steps; step++, from += Math::kValues * stride) {
    if (step % kChunkSteps == 0) ahead.tick();
    write_step<Math, true>(panel + step * kTileVectors, [&](int i, int v) __attribute__((always_inline)) {
      return Line::read_vector(kDType, from + i * stride + v * kLanes * bytes_of(kDType));
    });
  }
}

// A decoded panel from a matrix that is summed down its columns. Scales vary with depth, so they are applied here.
template <class Math>
void gather_down_columns(const Matrix& matrix, Range columns, Range depth, Words* panel, Prefetcher& ahead) {
  int64_t step = 0;
  if (!matrix.quantized() && matrix.data.has_contiguous_rows() && columns.size() == kTileColumns) {
    const DType dtype = matrix.data.dtype;
    const auto copy = dtype == DType::kBfloat16  ? copy_whole_steps<Math, DType::kBfloat16>
                      : dtype == DType::kFloat32 ? copy_whole_steps<Math, DType::kFloat32>
                                                 : copy_whole_steps<Math, DType::kFloat16>;
    step = depth.size() / Math::kValues;
    copy(matrix.data.at(depth.begin, columns.begin), matrix.data.row_stride, step, panel, ahead);
  }
  for (; step * Math::kValues < depth.size(); step++) {
    if (step % kChunkSteps == 0) ahead.tick();
    Floats values[Math::kValues][kTileVectors] = {};
    for (int64_t i = 0, row = depth.begin + step * Math::kValues; i < Math::kValues && row < depth.end; i++, row++) {
      matrix.read_values(row, columns.begin, columns.size(), reinterpret_cast<float*>(values[i]));
    }
    write_step<Math, false>(panel + step * kTileVectors, [&](int i, int v) { return values[i][v]; });
  }
  std::fill(panel + step * kTileVectors, panel + round_up(step, kChunkSteps) * kTileVectors, Words{});
}

// Scales or zero points for a tile's columns and `groups` groups, laid out as a panel is, times `unit`.
inline void gather_grid(const Matrix& matrix, const Grid& grid, Range columns, Range groups, float unit, Floats* to) {
  for (int64_t group = groups.begin; group < groups.end; group += kLanes, to += kLanes * kTileVectors) {
    const int count = lanes_for(groups.end - group);
    Floats rows[kTileColumns];
    for (int64_t i = 0; i < columns.size(); i++) {
      rows[i] = matrix.read_grid(grid, matrix.scale_row(columns.begin + i), group, count) * unit;
    }
    std::fill(rows + columns.size(), rows + kTileColumns, Floats{});
    for (int v = 0; v < kTileVectors; v++) {
      const char* square = reinterpret_cast<char*>(rows + v * kLanes);
      load_transposed(square, kVectorBytes, reinterpret_cast<Words*>(to) + v, kTileVectors);
    }
  }
}

}  // namespace moe::cpu
