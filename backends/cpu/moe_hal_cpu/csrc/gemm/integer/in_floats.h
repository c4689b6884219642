// The part of an integer product that needs floats: wide spans, and results whose slack is negative (inputs.h).
#pragma once

#include "gemm/integer/spans.h"
#include "gemm/scales.h"

namespace moe::cpu {

// Adds one span of `input`, times `vectors` vectors of weight rows from `column` on, to their totals. `place` is where
// `groups` has the first one's scale.
void add_span_in_floats(const Matrix& matrix, int64_t column, int vectors, int64_t span, Line input,
                        const GroupScales& groups, int64_t place, Totals* totals);

// Whole input rows times up to one vector of weight rows, which are decoded once for them all. It overwrites `groups`.
void multiply_in_floats(const Matrix& matrix, Range columns, const Line* inputs, int rows, GroupScales& groups,
                        Floats* results);

// Marks weight rows, among up to one vector of them, whose codes all stand for zero. It overwrites `groups`.
Ints find_zero_rows(const Matrix& matrix, Range columns, GroupScales& groups);

}  // namespace moe::cpu
