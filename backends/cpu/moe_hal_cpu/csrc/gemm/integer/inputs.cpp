#include "gemm/integer/inputs.h"

#include <cmath>

#include "gemm/extremes.h"
#include "gemm/prefetch.h"

namespace moe::cpu {
namespace {

constexpr int kVectorDepth = kLanes * kSpanDepth;
// Adding this rounds a float to an integer, which is then its low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr int32_t kInfinityBits = 0x7F800000;

// The error that is allowed, as a share of Σ |x·w|: for bf16 half its epsilon, and for fp16 just under its own.
constexpr float tolerance(DType dtype) { return dtype == DType::kBfloat16 ? 0x1p-8f : 0x1.Ep-11f; }
// Spans are marked wide until the rest lose at most this, for each span, times a typical span's largest input. With
// ordinary weights, each gives two or three times as much slack.
constexpr float kLossBudget = 0.2f;

// Reads up to kLanes spans, and gives each one a lane.
MOE_INLINE void read_spans(Line from, int64_t count, Floats (&values)[kSpanDepth]) {
  Floats line[kSpanDepth];
  int64_t index = 0;
  if (from.stride == 1) {
    with_float_dtype(from.dtype, [&](auto dtype) __attribute__((always_inline)) {
      for (; index + kLanes <= count; index += kLanes) {
        line[index / kLanes] = Line::read_vector(dtype, from.data + index * bytes_of(dtype));
      }
    });
  }
  for (; index < kVectorDepth; index += kLanes) {
    line[index / kLanes] = index < count ? from.read(index, lanes_for(count - index)) : Floats{};
  }
  for (int first = 0; first < kSpanDepth; first += kLanes) {
    load_transposed(reinterpret_cast<char*>(line + first / kLanes), 4 * kSpanDepth,
                    reinterpret_cast<Words*>(values + first), 1);
  }
}

// What one integer is worth, given the bits of a segment's largest magnitude. It is a normal number even when halved.
template <int kBits>
MOE_INLINE Floats quantum_for(Ints top) {
  if (kBits == 8) return Floats(larger(top, Ints(splat(0x1p-118f)))) / 127.0f;
  // Two signed bytes reach 127 · 256 + 127, so a value above that takes the next exponent.
  const Ints exponent = larger(Ints((Words(top) + (1 << 16)) >> 23), Ints{} + 16);
  return Floats((exponent - 14) << 23);
}

// What a row's spans lose, and how large they are.
struct RowSummary {
  Floats losses = {};
  Ints exponents = {}, counted = {};
  Words least = ~Words{};  // The smallest magnitude's bits, less 1, so that zero counts as the largest.

  // From the geometric mean of the spans' largest inputs, which an outlier hardly moves.
  float budget() const {
    const float spans = sum_lanes(to_floats(counted));
    return spans == 0 ? 0 : kLossBudget * spans * std::exp2(sum_lanes(to_floats(exponents)) / spans / 16 - 127);
  }
};

// What rounding needs to know of a format's codes (codes.h).
struct CodeTraits {
  int offset, reach;
  float unit;
  uint8_t depths[kSpanDepth];

  template <class Codes>
  static constexpr CodeTraits of() {
    CodeTraits traits{Codes::kOffset, Codes::kReach, Codes::kUnit, {}};
    for (int i = 0; i < kSpanDepth; i++) traits.depths[i] = Codes::depth_of(i / 4, i % 4);
    return traits;
  }
};

template <class Encoding>
MOE_INLINE void round_spans(const Floats (&values)[kSpanDepth], float loss_factor, const CodeTraits& codes,
                            SpanFields fields, RowSummary& summary) {
  Ints top = {};
  Words least = summary.least;
#pragma GCC unroll 8
  for (const Floats& value : values) {
    const Words size = Words(absolute(value));
    top = larger(top, Ints(size)), least = size - 1 < least ? size - 1 : least;
  }
  summary.least = least;
  top = over_segment<Encoding::kSpans>(top, larger);
  const Ints finite = top < kInfinityBits;
  const Floats quantum = quantum_for<Encoding::kBits>(top & finite), inverse = 1.0f / quantum;

  Words integers[kSpanDepth], sum = {};
  Floats lost[2] = {};
#pragma GCC unroll 8
  for (int i = 0; i < kSpanDepth; i++) {
    const Floats value = values[codes.depths[i]], rounded = fma(value, inverse, splat(kRounder));
    integers[i] = Words(rounded);
    sum += integers[i];
    if (Encoding::kBits == 16) lost[i % 2] += absolute(fma(kRounder - rounded, quantum, value));
  }
  Encoding::encode(integers, codes.offset, fields);
  sum -= kSpanDepth * Words(splat(kRounder));
  fields.set(kSum, to_floats(Ints(over_segment<Encoding::kSpans>(sum, [](Words a, Words b) { return a + b; }))));
  fields.set(kScale, quantum * codes.unit);
  const Floats loss = finite ? (lost[0] + lost[1]) * loss_factor : splat(INFINITY);
  fields.set(kLoss, loss);
  summary.losses += loss;
  summary.exponents += (top & finite) >> 19;
  summary.counted -= (top & finite) > 0;
}

// Marks the spans that lose most as wide, until the rest fit the budget. Returns how many that took.
int mark_wide_spans(const RoundedRows& rows, int row, float budget) {
  const auto loss = [&](int64_t span) { return load<float>(rows.at(row, span, kLoss)); };
  const auto loss_below = [&](float limit) {
    float total = 0;
    for (int64_t span = 0; span < rows.spans; span++) total += loss(span) < limit ? loss(span) : 0;
    return total;
  };
  // Below the last limit, any losses would fit.
  float limit = budget > 0 ? std::min(budget, 0x1p127f) : 0x1p-149f;
  while (limit * rows.spans > budget && budget > 0 && loss_below(limit) > budget) limit *= 0.75f;

  int count = 0;
  for (int64_t span = 0; span < rows.spans; span++) {
    if (loss(span) <= 0 || loss(span) < limit) continue;
    *rows.at(row, span, kScale) = *rows.at(row, span, kLoss) = 0;
    *rows.at(row, count++, kWide) = static_cast<uint32_t>(span);
  }
  return count;
}

// `upcoming` is prefetched.
template <class Encoding>
__attribute__((noinline)) bool round_row(const RoundedRows& to, int row, Line values, Line upcoming, int64_t depth,
                                         const CodeTraits& codes) {
  const float largest_code = codes.reach * codes.unit, loss_factor = largest_code / tolerance(values.dtype);
  RowSummary summary;
  for (int64_t first = 0; first < depth; first += kVectorDepth) {
    const int64_t count = std::min<int64_t>(kVectorDepth, depth - first);
    for (int64_t byte = 0; upcoming.stride == 1 && byte < count * bytes_of(values.dtype); byte += kCacheLine) {
      __builtin_prefetch(upcoming.at(first) + byte, 0, 2);
    }
    Floats spans[kSpanDepth];
    read_spans(values.from(first), count, spans);
    round_spans<Encoding>(spans, loss_factor, codes, {to.at(row, first / kSpanDepth)}, summary);
  }
  const float lost = sum_lanes(summary.losses), budget = lost > 0 ? summary.budget() * largest_code : 0;
  to.wide_counts[row] = lost <= budget && std::isfinite(lost) ? 0 : mark_wide_spans(to, row, budget);
  return any_lane(summary.least < Words(splat(kLeastSafeInput)) - 1);
}

}  // namespace

bool round_rows(const RoundedRows& to, const Line* inputs, int bits, const Matrix& matrix) {
  bool tiny = false;
  with_encodings(bits, matrix, [&](auto codes, auto encodings) {
    using Few = typename decltype(encodings)::Few;
    static constexpr CodeTraits kTraits = CodeTraits::of<decltype(codes)>();
    const auto round = to.rows <= Few::kStreamedRows ? round_row<Few> : round_row<typename decltype(encodings)::Many>;
    for (int row = 0; row < to.rows; row++) {
      tiny |= round(to, row, inputs[row], inputs[std::min(row + 1, to.rows - 1)], matrix.columns, kTraits);
    }
  });
  return tiny;
}

}  // namespace moe::cpu
