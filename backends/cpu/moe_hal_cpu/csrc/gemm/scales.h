// Packing scales and zero points in the layout of a panel: some vectors for each group, one lane to a column.
#pragma once

#include "gemm/matrix.h"

namespace moe::cpu {

// Groups are gathered this many at a time, which is what a square of one-byte scales holds.
constexpr int kBatchGroups = 64;

struct GroupScales {
  Floats scales[kBatchGroups * kTileVectors];
  Floats zeros[kBatchGroups * kTileVectors];

  // Gathers up to kBatchGroups groups, with `vectors` vectors to each. Scales are multiplied by `unit`.
  void gather(const Matrix& matrix, Range columns, Range groups, int vectors, float unit);
};

}  // namespace moe::cpu
