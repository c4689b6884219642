// Packing scales and zero points in the layout of a panel: some vectors for each group, one lane to a column.
#pragma once

#include "gemm/matrix.h"

namespace moe::cpu {

// Groups are gathered this many at a time, which is what a square of one-byte scales holds.
constexpr int kBatchGroups = 64;
// Or this many, for the rows of a whole block of depth.
constexpr int kDeepGroups = 16;

struct GroupScales {
  static constexpr int kVectors = std::max(kBatchGroups * kTileVectors, kDeepGroups* kBlockSteps / kLanes);
  Floats scales[kVectors];
  Floats zeros[kVectors];

  // Gathers up to kBatchGroups groups, with `vectors` vectors to each. Scales are multiplied by `unit`.
  void gather(const Matrix& matrix, Range columns, Range groups, int vectors, float unit);
  // The same, with a copy of its group's for each segment of this depth.
  void gather_segments(const Matrix& matrix, Range columns, Range segments, int64_t depth, int vectors, float unit);
};

}  // namespace moe::cpu
