#include "gemm/extremes.h"

#include <algorithm>
#include <cmath>

namespace moe::cpu {
namespace {

// From here up, a product with the smallest code is a normal number, with room for terms to cancel.
constexpr float kLeastSafeInput = 0x1p-100f;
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

MOE_INLINE bool any_lane(Ints mask) { return largest(mask & 1); }

template <class Math>
struct PackedRow {
  static constexpr int64_t kBlockDepth = kBlockSteps * Math::kValues;
  Workspace& space;
  int rows, row;
  int64_t depth;

  MOE_INLINE Floats read(uint64_t index) const {
    const char* block = reinterpret_cast<char*>(space.packed_input(index / kBlockDepth, rows) + row * kBlockSteps);
    return Line::read_vector(Math::kDType, block + index % kBlockDepth * bytes_of(Math::kDType));
  }

  template <Ints kTest(Floats)>
  bool any() const {
    return any_lane(lanes_where(depth, [&](int64_t index, int) { return kTest(read(index)); }));
  }

  float times_scaled_weights(const Matrix& matrix, int64_t column) const {
    float total = 0;
    for (int64_t first = 0; first < depth; first += kBlockDepth) {
      const int64_t count = std::min(kBlockDepth, depth - first);
      float weights[kBlockDepth] = {};
      matrix.read_values(column, first, count, weights);
      Floats partial = {};
      for (int64_t index = 0; index < count; index += kLanes) {
        partial = fma(read(first + index), load<Floats>(weights + index), partial);
      }
      total += sum_lanes(partial);
    }
    return total;
  }
};

bool has_large_scale(const Matrix& matrix, Range columns) {
  const int64_t groups = ceil_div(matrix.columns, matrix.block_columns), last = matrix.scale_row(columns.end - 1);
  Ints found = {};
  for (int64_t row = matrix.scale_row(columns.begin); row <= last; row++) {
    found |= lanes_where(groups, [&](int64_t group, int count) __attribute__((always_inline)) {
      return magnitudes(matrix.read_grid(matrix.scale, row, group, count)) > magnitudes(splat(kLargestSafeScale));
    });
  }
  return any_lane(found);
}

template <class Math>
void mend_overflows(const PackedRow<Math>& input, const Strip& strip, float* sums) {
  const int64_t width = strip.columns.size();
  const auto overflowed = [&](int64_t index, int) { return is_not_finite(load<Floats>(sums + index)); };
  if (!any_lane(lanes_where(width, overflowed))) return;
  // No order of summation would give these a finite result.
  if (input.template any<is_not_finite>()) return;
  for (int64_t i = 0; i < width; i++) {
    if (!std::isfinite(sums[i])) sums[i] = input.times_scaled_weights(strip.matrix, strip.columns.begin + i);
  }
}

}  // namespace

template <class Math>
bool has_tiny_input(Workspace& space, int rows, int64_t depth) {
  for (int row = 0; row < rows; row++) {
    if (PackedRow<Math>{space, rows, row, depth}.template any<is_tiny>()) return true;
  }
  return false;
}

template <class Math>
void mend_extremes(Workspace& space, int rows, bool tiny_input, const Strip& strip, Sums sums) {
  const Matrix& matrix = strip.matrix;
  for (int row = 0; row < rows; row++) mend_overflows<Math>({space, rows, row, matrix.columns}, strip, sums.row(row));
  if (!tiny_input || !has_large_scale(matrix, strip.columns)) return;
  for (int64_t column = strip.columns.begin; column < strip.columns.end; column++) {
    if (!has_large_scale(matrix, {column, column + 1})) continue;
    for (int row = 0; row < rows; row++) {
      const PackedRow<Math> input{space, rows, row, matrix.columns};
      if (!input.template any<is_tiny>()) continue;
      sums.row(row)[column - strip.columns.begin] = input.times_scaled_weights(matrix, column);
    }
  }
}

template bool has_tiny_input<FloatMath>(Workspace&, int, int64_t);
template void mend_extremes<FloatMath>(Workspace&, int, bool, const Strip&, Sums);
#ifdef MOE_HAS_BF16_PAIRS
template bool has_tiny_input<PairMath>(Workspace&, int, int64_t);
template void mend_extremes<PairMath>(Workspace&, int, bool, const Strip&, Sums);
#endif

}  // namespace moe::cpu
