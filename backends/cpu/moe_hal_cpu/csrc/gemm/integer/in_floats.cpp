#include "gemm/integer/in_floats.h"

namespace moe::cpu {
namespace {

template <class Codes>
MOE_INLINE Floats span_sum(const Words (&raw)[4], const float* inputs, Floats zero) {
  Floats sums[2] = {};
  for (const Words& word : raw) {
    unrolled<Codes::kSteps>([&](auto step) __attribute__((always_inline)) {
      sums[step % 2] = fma(splat(inputs[step]), Floats(Codes::template step<step>(word, zero)), sums[step % 2]);
    });
    inputs += Codes::kSteps;
  }
  return sums[0] + sums[1];
}

}  // namespace

void add_span_in_floats(const Matrix& matrix, int64_t column, int vectors, int64_t span, Line input,
                        const GroupScales& groups, int64_t place, Totals* totals) {
  float inputs[kSpanDepth] = {};
  for_vectors(std::min<int64_t>(kSpanDepth, matrix.columns - span * kSpanDepth),
              [&](int64_t index, int count) { store(inputs + index, input.read(span * kSpanDepth + index, count)); });
  with_code_decoder(matrix.format, matrix.zeros.data, [&](auto codes) {
    if constexpr (codes.kSteps == 8) {
      for (int v = 0; v < vectors; v++) {
        Words raw[4];
        load_span(matrix, column + v * kLanes, span, raw);
        const Floats sum = span_sum<decltype(codes)>(raw, inputs, groups.zeros[place + v]);
        totals[v].value = fma(sum, groups.scales[place + v], totals[v].value);
        totals[v].slack += absolute(sum * groups.scales[place + v]);
      }
    }
  });
}

Floats multiply_in_floats(const Matrix& matrix, Range columns, Line input, GroupScales& groups) {
  const int64_t spans = ceil_div(matrix.columns, kSpanDepth), count = ceil_div(matrix.columns, matrix.block_columns);
  const int shift = group_shift(matrix);
  Totals totals = {};
  for (int64_t first = 0; first < count; first += kBatchGroups) {
    const Range batch{first, std::min(first + kBatchGroups, count)};
    groups.gather(matrix, columns, batch, 1, 1);
    for (int64_t span = first << shift; span < std::min(batch.end << shift, spans); span++) {
      add_span_in_floats(matrix, columns.begin, 1, span, input, groups, (span >> shift) - first, &totals);
    }
  }
  return totals.value;
}

}  // namespace moe::cpu
