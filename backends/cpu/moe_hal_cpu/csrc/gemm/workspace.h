// One thread's memory for a product.
#pragma once

#include "gemm/scales.h"

namespace moe::cpu {

constexpr int kPanelVectors = kBlockSteps * kTileVectors;

struct Workspace {
  Words panel[kPanelVectors];
  Words spare[kPanelVectors];
  GroupScales groups;

  // The packed rows follow, block by block, so that a block's rows lie together. The last is padded with zeros.
  uint32_t* packed_input(int64_t block, int rows) {
    return reinterpret_cast<uint32_t*>(this + 1) + block * rows * kBlockSteps;
  }
};

// Where the first of `rows` packed rows has this step.
constexpr uint64_t input_offset(uint64_t step, int rows) {
  return step / kBlockSteps * rows * kBlockSteps + step % kBlockSteps;
}

}  // namespace moe::cpu
