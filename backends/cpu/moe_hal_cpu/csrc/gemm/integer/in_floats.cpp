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

  // weight(i) is a vector of unscaled weights. There are four sums, so that none waits long for the last.
  template <class Weight>
  MOE_INLINE Floats times(Weight weight) const {
    Floats sums[4] = {};
    unrolled<kSpanDepth>(
        [&](auto i) __attribute__((always_inline)) { sums[i % 4] = fma(splat(values[i]), weight(i), sums[i % 4]); });
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// Calls body(weight), where weight(i) decodes place i of one span of a vector of weight rows.
template <class Body>
MOE_INLINE void with_span_weights(const Matrix& matrix, int64_t column, int64_t span, Floats zero, Body body) {
  Words raw[4];
  load_span(matrix, column, span, raw);
  with_code_decoder(matrix.format, matrix.zeros.data, [&](auto codes) __attribute__((always_inline)) {
    using Codes = decltype(codes);
    if constexpr (Codes::kSteps == 8) {
      body([&](auto i)
               __attribute__((always_inline)) { return Floats(Codes::template step<i % 8>(raw[i / 8], zero)); });
    } else {
      std::abort();
    }
  });
}

// Calls body(span, place) in rising depth, where `place` is that of the span's scale and zero point in `groups`.
template <class Body>
MOE_INLINE void for_spans(const Matrix& matrix, Range columns, GroupScales& groups, Body body) {
  const int64_t spans = ceil_div(matrix.columns, kSpanDepth), count = ceil_div(matrix.columns, matrix.block_columns);
  const int shift = group_shift(matrix);
  for (int64_t first = 0; first < count; first += kBatchGroups) {
    const Range batch{first, std::min(first + kBatchGroups, count)};
    groups.gather(matrix, columns, batch, 1, 1);
    for (int64_t span = first << shift; span < std::min(batch.end << shift, spans); span++) {
      body(span, (span >> shift) - first);
    }
  }
}

}  // namespace

void add_span_in_floats(const Matrix& matrix, int64_t column, int vectors, int64_t span, Line input,
                        const GroupScales& groups, int64_t place, Totals* totals) {
  const SpanValues values(input, span, matrix.columns);
  for (int v = 0; v < vectors; v++) {
    with_span_weights(matrix, column + v * kLanes, span, groups.zeros[place + v], [&](auto weight) {
      const Floats sum = values.times(weight);
      totals[v].value = fma(sum, groups.scales[place + v], totals[v].value);
      totals[v].slack += absolute(sum * groups.scales[place + v]);
    });
  }
}

void multiply_in_floats(const Matrix& matrix, Range columns, const Line* inputs, int rows, GroupScales& groups,
                        Floats* results) {
  if (rows == 1) {
    Totals totals = {};
    for_spans(matrix, columns, groups, [&](int64_t span, int64_t place) {
      add_span_in_floats(matrix, columns.begin, 1, span, *inputs, groups, place, &totals);
    });
    *results = totals.value;
    return;
  }
  std::fill_n(results, rows, Floats{});
  for_spans(matrix, columns, groups, [&](int64_t span, int64_t place) {
    Floats weights[kSpanDepth];
    with_span_weights(matrix, columns.begin, span, groups.zeros[place], [&](auto weight) {
      unrolled<kSpanDepth>([&](auto i) __attribute__((always_inline)) { weights[i] = weight(i); });
    });
    for (int row = 0; row < rows; row++) {
      const Floats sum = SpanValues(inputs[row], span, matrix.columns).times([&](int i) { return weights[i]; });
      results[row] = fma(sum, groups.scales[place], results[row]);
    }
  });
}

Ints find_zero_rows(const Matrix& matrix, Range columns, GroupScales& groups) {
  // The padding of a short last span would not read as zero.
  if (matrix.columns % kSpanDepth) return Ints{};
  const bool is_fp4 = matrix.format == Format::kMxfp4;
  Words zero = Words{} + (is_fp4 ? 0u : Int4Bytes::kOffset), differences = {};
  for_spans(matrix, columns, groups, [&](int64_t span, int64_t place) {
    if (matrix.zeros.data) {
      zero = Words(__builtin_convertvector(groups.zeros[place], Ints));
      differences |= zero >> 4;
    }
    Words raw[4];
    load_span(matrix, columns.begin, span, raw);
    for (const Words& word : raw) differences |= word ^ zero * 0x11111111u;
  });
  return (differences & (is_fp4 ? 0x77777777u : ~0u)) == 0;  // FP4 has a negative zero too.
}

}  // namespace moe::cpu
