// Streaming quantised weights, which are decoded in registers.
//
// So few columns give too few chains of steps to hide a multiplication's latency. Instead, neighbouring chains along
// the depth run side by side, as a *span*, and their sums are then scaled and added in order.
#pragma once

#include "gemm/product.h"
#include "gemm/workspace.h"

namespace moe::cpu {

constexpr int kCodeStreams = 16;
// More rows repay decoding into a panel.
constexpr int kMostCodeRows = kRegisters / 4;

// Like Product::multiply, for a strip that can be streamed and whose groups fit the blocks.
template <class Math>
void stream_codes(Workspace& space, int rows, const Strip& strip, const Strip* next, Sums sums);

}  // namespace moe::cpu
