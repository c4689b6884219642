#include "gemm/extremes.h"

#include <algorithm>
#include <cmath>

namespace moe::cpu {
namespace {

// Up to here, what a partial sum loses to underflow is no more than a scaled term may lose.
constexpr float kLargestSafeScale = 1.0f;

// Magnitudes are compared as integers, which works whether or not subnormals are flushed.
MOE_INLINE Ints magnitudes(Floats values) { return Ints(values) & 0x7FFFFFFF; }
MOE_INLINE Ints is_not_finite(Floats values) { return magnitudes(values) >= magnitudes(splat(INFINITY)); }
MOE_INLINE Ints is_tiny(Floats values) {
  return (magnitudes(values) > 0) & (magnitudes(values) < magnitudes(splat(kLeastSafeInput)));
}

// The union of test(index, count) over `size` lanes, taken a vector at a time.
template <class Test>
MOE_INLINE Ints lanes_where(int64_t size, Test test) {
  Ints found = {};
  for_vectors(size, [&](int64_t index, int count) __attribute__((always_inline)) {
    found |= count == kLanes ? test(index, kLanes) : test(index, count) & (lane_numbers() < count);
  });
  return found;
}

template <Ints kTest(Floats)>
bool any_input(Line input, int64_t depth) {
  Ints found;
  with_float_dtype(input.dtype, [&](auto dtype) {
    const Line line{input.data, dtype, input.stride};
    found = lanes_where(
        depth, [&](int64_t index, int count) __attribute__((always_inline)) { return kTest(line.read(index, count)); });
  });
  return any_lane(found);
}

float times_scaled_weights(Line input, const Matrix& matrix, int64_t column) {
  float total = 0;
  for (int64_t first = 0; first < matrix.columns; first += kBlockSteps) {
    const int64_t size = std::min<int64_t>(kBlockSteps, matrix.columns - first);
    float weights[kBlockSteps] = {};
    matrix.read_values(column, first, size, weights);
    Floats partial = {};
    for_vectors(size, [&](int64_t index, int count) {
      partial = fma(input.read(first + index, count), load<Floats>(weights + index), partial);
    });
    total += sum_lanes(partial);
  }
  return total;
}

bool has_large_scale(const Matrix& matrix, Range columns) {
  const int64_t groups = ceil_div(matrix.columns, matrix.block_columns), last = matrix.scale_row(columns.end - 1);
  Ints found = {};
  for (int64_t row = matrix.scale_row(columns.begin); row <= last; row++) {
    const float factor = matrix.factor(row);
    if (std::abs(factor) > kLargestSafeScale) return true;
    found |= lanes_where(groups, [&](int64_t group, int count) __attribute__((always_inline)) {
      const Floats scales = matrix.read_grid(matrix.scale, row, group, count) * factor;
      return magnitudes(scales) > magnitudes(splat(kLargestSafeScale));
    });
  }
  return any_lane(found);
}

void mend_overflows(Line input, const Strip& strip, float* sums) {
  const int64_t width = strip.columns.size();
  const auto overflowed = [&](int64_t index, int) { return is_not_finite(load<Floats>(sums + index)); };
  if (!any_lane(lanes_where(width, overflowed))) return;
  // No order of summation would give these a finite result.
  if (any_input<is_not_finite>(input, strip.matrix.columns)) return;
  for (int64_t i = 0; i < width; i++) {
    if (!std::isfinite(sums[i])) sums[i] = times_scaled_weights(input, strip.matrix, strip.columns.begin + i);
  }
}

}  // namespace

bool has_tiny_input(const Line* inputs, int rows, int64_t depth) {
  for (int row = 0; row < rows && inputs[row].dtype != DType::kFloat16; row++) {
    if (any_input<is_tiny>(inputs[row], depth)) return true;
  }
  return false;
}

void mend_extremes(const Line* inputs, int rows, bool tiny_input, const Strip& strip, Sums sums) {
  const Matrix& matrix = strip.matrix;
  for (int row = 0; row < rows; row++) mend_overflows(inputs[row], strip, sums.row(row));
  if (!tiny_input || !has_large_scale(matrix, strip.columns)) return;
  for (int64_t column = strip.columns.begin; column < strip.columns.end; column++) {
    if (!has_large_scale(matrix, {column, column + 1})) continue;
    for (int row = 0; row < rows; row++) {
      const Line input = inputs[row];
      if (!any_input<is_tiny>(input, matrix.columns)) continue;
      sums.row(row)[column - strip.columns.begin] = times_scaled_weights(input, matrix, column);
    }
  }
}

}  // namespace moe::cpu
