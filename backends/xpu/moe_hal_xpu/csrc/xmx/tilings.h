// The XMX kernel's tiles, and the rule that picks one.
//
// A sub-group computes a patch of 32 columns, and of 16 rows in decoding or 64 in prefill. Only that height is compiled
// in. How a work-group lays out its patches, and how many sub-groups share each one's depth, are arguments.
#pragma once

#include <iterator>

#include "device.h"

namespace moe::xpu::xmx {

constexpr int kPatchWidth = 32, kShortPatch = 16, kTallPatch = 64;

// The counts are powers of two.
struct Tiling {
  int patch_height, down, across, splits;

  MOE_INLINE constexpr int height() const { return down * patch_height; }
  MOE_INLINE constexpr int width() const { return across * kPatchWidth; }
  MOE_INLINE constexpr int sub_groups() const { return down * across * splits; }
};

struct Choice {
  const char* name;
  Tiling tiling;
  int64_t above_rows;  // The rule takes it only if an expert has more rows than this, on average.
};
constexpr int64_t kOnlyIfForced = INT64_MAX;

// The heights and their thresholds follow sgl-kernel-xpu's grouped GEMM.
constexpr Choice kChoices[] = {
    {"16x32", {kShortPatch, 1, 1, 16}, kOnlyIfForced},
    {"16x64", {kShortPatch, 1, 2, 8}, 0},
    {"16x128", {kShortPatch, 1, 4, 4}, kOnlyIfForced},
    {"32x128", {kShortPatch, 2, 4, 2}, 8},
    {"64x128", {kTallPatch, 1, 4, 4}, 16},
    {"64x256", {kTallPatch, 1, 8, 2}, 16},
    {"128x256", {kTallPatch, 2, 8, 1}, 48},
    {"256x128", {kTallPatch, 4, 4, 1}, kOnlyIfForced},
    {"256x256", {kTallPatch, 4, 8, 1}, 128},
};
constexpr int kChoiceCount = std::size(kChoices);

// With 256 registers each, 32 sub-groups fill an Xe core.
constexpr int most_sub_groups(int patch_height) { return patch_height == kTallPatch ? 32 : 16; }

constexpr bool all_fit() {
  for (const Choice& choice : kChoices) {
    const int count = choice.tiling.sub_groups();
    // `Groups::check` counts on kThreads threads at least.
    if (count < kSubGroups || count > most_sub_groups(choice.tiling.patch_height)) return false;
  }
  return true;
}
static_assert(all_fit() && most_sub_groups(kTallPatch) * kLanes <= kMostGroupSize);

// About as many as a card has Xe cores: BMG has 20 or 32, and a PVC stack 56 or 64.
constexpr int64_t kEnoughTiles = 32;

// The last choice that the experts' rows warrant and that makes enough tiles, or else the first that the kernel has.
inline const Choice& by_rule(int64_t experts, int64_t rows, int64_t width, int least_patch) {
  const Choice* chosen = nullptr;
  const int64_t each = ceil_div(rows, experts);
  for (const Choice& choice : kChoices) {
    const auto& [name, tiling, above_rows] = choice;
    if (above_rows == kOnlyIfForced || tiling.patch_height < least_patch) continue;
    const int64_t tiles = experts * ceil_div(each, tiling.height()) * ceil_div(width, tiling.width());
    if (!chosen || (each > above_rows && tiles >= kEnoughTiles)) chosen = &choice;
  }
  return *chosen;
}

}  // namespace moe::xpu::xmx
