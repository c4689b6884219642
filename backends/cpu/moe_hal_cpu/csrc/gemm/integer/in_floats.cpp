#include "gemm/integer/in_floats.h"

namespace moe::cpu {
namespace {

// One span of an input row, padded with zeros.
struct SpanValues {
  float values[kSpanDepth];

  MOE_INLINE SpanValues(Line input, int64_t span, int64_t depth) {
    const Line from = input.from(span * kSpanDepth);
    const int64_t count = depth - span * kSpanDepth;
    if (count >= kSpanDepth && from.stride == 1) {
      with_float_dtype(from.dtype, [&](auto dtype) __attribute__((always_inline)) {
        MOE_UNROLL
        for (int i = 0; i < kSpanDepth; i += kLanes) {
          store(values + i, Line::read_vector(dtype, from.data + i * bytes_of(dtype)));
        }
      });
      return;
    }
    for (int i = 0; i < kSpanDepth; i += kLanes) {
      store(values + i, i < count ? from.read(i, lanes_for(count - i)) : Floats{});
    }
  }

  // Adds the span's product to the totals. weight(i) is a vector of unscaled weights. Each half has two sums, so that
  // none waits long for the last.
  template <class Weight>
  MOE_INLINE void add_product(Weight weight, const GroupScales& groups, Places places, Totals& totals) const {
    Floats sums[4] = {};
    unrolled<kSpanDepth>([&](auto turn) __attribute__((always_inline)) {
      constexpr int kHalf = turn / 2 % 2, i = kHalf * kSpanDepth / 2 + turn / 4 * 2 + turn % 2;
      sums[turn % 4] = fma(splat(values[i]), weight(std::integral_constant<int, i>{}), sums[turn % 4]);
    });
    const Floats first = (sums[0] + sums[1]) * groups.scales[places.first];
    const Floats sum = fma(sums[2] + sums[3], groups.scales[places.second], first);
    totals.value += sum, totals.slack += absolute(sum);
  }
};

// Calls body(weight), where weight(i) decodes place i of one span of a vector of weight rows.
template <class Body>
MOE_INLINE void with_span_weights(const Matrix& matrix, int64_t column, int64_t span, Floats zero, Body body) {
  with_code_decoder(matrix.format, matrix.zeros.data, [&](auto codes) __attribute__((always_inline)) {
    using Codes = decltype(codes);
    if constexpr (std::is_same_v<Codes, Fp8>) {
      std::abort();
    } else {
      const auto words = SpanWords<kSpanDepth / Codes::kSteps>::anywhere(matrix, column, span);
      body([&](auto i) __attribute__((always_inline)) {
        return Floats(Codes::template step<i % Codes::kSteps>(words.raw[i / Codes::kSteps], zero));
      });
    }
  });
}

// Calls body(span, places) in rising depth.
template <class Body>
MOE_INLINE void for_spans(const Matrix& matrix, Range columns, GroupScales& groups, Body body) {
  const int64_t total = ceil_div(matrix.columns, kSpanDepth), count = ceil_div(matrix.columns, matrix.block_columns);
  const SpanGroups span_groups(matrix);
  for (int64_t first = 0; first < count; first += kBatchGroups) {
    const Range batch{first, std::min(first + kBatchGroups, count)}, spans = span_groups.spans_of(batch);
    gather_for_spans(matrix, columns, batch, 1, groups);
    for (int64_t span = spans.begin; span < std::min(spans.end, total); span++) {
      body(span, Places(span_groups.of(span) - first, span_groups.of(span, 1) - first));
    }
  }
}

}  // namespace

void add_span_in_floats(const Matrix& matrix, int64_t column, int vectors, int64_t span, Line input,
                        const GroupScales& groups, Places places, Totals* totals) {
  const SpanValues values(input, span, matrix.columns);
  for (int v = 0; v < vectors; v++, places.first++, places.second++) {
    with_span_weights(matrix, column + v * kLanes, span, groups.zeros[places.first],
                      [&](auto weight) { values.add_product(weight, groups, places, totals[v]); });
  }
}

void multiply_in_floats(const Matrix& matrix, Range columns, const Line* inputs, int rows, GroupScales& groups,
                        Totals* results) {
  std::fill_n(results, rows, Totals{});
  for_spans(matrix, columns, groups, [&](int64_t span, Places places) {
    if (rows == 1) return add_span_in_floats(matrix, columns.begin, 1, span, *inputs, groups, places, results);
    Floats weights[kSpanDepth];
    with_span_weights(matrix, columns.begin, span, groups.zeros[places.first], [&](auto weight) {
      unrolled<kSpanDepth>([&](auto i) __attribute__((always_inline)) { weights[i] = weight(i); });
    });
    for (int row = 0; row < rows; row++) {
      const SpanValues values(inputs[row], span, matrix.columns);
      values.add_product([&](int i) { return weights[i]; }, groups, places, results[row]);
    }
  });
}

Ints find_zero_rows(const Matrix& matrix, Range columns, GroupScales& groups) {
  // The padding of a short last span would not read as zero.
  if (matrix.format == Format::kInt4 && matrix.columns % kSpanDepth) return Ints{};
  Words found = {};
  with_code_bytes(matrix.format, [&](auto codes) {
    for_spans(matrix, columns, groups, [&](int64_t span, Places places) {
      const Floats zero = matrix.zeros.data ? groups.zeros[places.first] : splat(codes.kOffset);
      const auto words = SpanWords<decltype(codes)::kSpanWords>::anywhere(matrix, columns.begin, span);
      for (const Words& word : words.raw) found |= codes.nonzero(word, Words(__builtin_convertvector(zero, Ints)));
    });
  });
  return found == 0;
}

}  // namespace moe::cpu
