// Mending the sums that go wrong because a scale is applied after its partial sum (gemm/summation.h).
//
// An unscaled partial sum may overflow, or lose bits to underflow, though every scaled term fits fp32. Such sums are
// found afterwards, which leaves the kernels' loops alone, and made again from scaled weights. That is many times
// slower, and ordinary numbers never need it. Whether a sum is made again depends on its own row and column alone.
#pragma once

#include "gemm/product.h"

namespace moe::cpu {

// From here up, a product with the smallest code is a normal number, with room for terms to cancel.
constexpr float kLeastSafeInput = 0x1p-100f;

// Whether any input row has a value below that, other than zero.
bool has_tiny_input(const Line* inputs, int rows, int64_t depth);

// Call it once a kernel has written `sums`. `tiny_input` is the answer of `has_tiny_input`.
void mend_extremes(const Line* inputs, int rows, bool tiny_input, const Strip& strip, Sums sums);

}  // namespace moe::cpu
