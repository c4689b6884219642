// The part of an integer product that needs floats: wide spans, and results whose slack is negative (inputs.h).
#pragma once

#include <utility>

#include "gemm/integer/codes.h"

namespace moe::cpu {

// Where `GroupScales` has the scale of each half of a span.
using Places = std::pair<int64_t, int64_t>;

// Adds one span of `input`, times `vectors` vectors of weight rows from `column` on, to their totals. `places` are the
// first one's.
void add_span_in_floats(const Matrix& matrix, int64_t column, int vectors, int64_t span, Line input,
                        const GroupScales& groups, Places places, Totals* totals);

// Whole input rows times up to one vector of weight rows, which are decoded once for them all. It overwrites `groups`.
void multiply_in_floats(const Matrix& matrix, Range columns, const Line* inputs, int rows, GroupScales& groups,
                        Totals* results);

// Marks weight rows, among up to one vector of them, whose codes all stand for zero. It overwrites `groups`.
Ints find_zero_rows(const Matrix& matrix, Range columns, GroupScales& groups);

}  // namespace moe::cpu
