// instructions.h for the CPU device, lane for lane as Intel's specifications define each instruction.
//
// A block message that breaks their terms is undefined on a card. Here it is rejected, as a bad index is.
#pragma once

#include "xmx/registers.h"

namespace moe::xpu::xmx {

// Only these models care which 16-bit type it is. They learn it at run time, which halves the kernels to compile.
struct AnyElement {
  bool is_bfloat16;

  // A subnormal bf16 reads as zero, as it may on a card.
  MOE_INLINE float decode(uint16_t bits) const {
    return !is_bfloat16 ? Float16::decode(bits) : bits & 0x7f80 ? Bfloat16::decode(bits) : 0.0f;
  }
};

template <class Use>
void with_element(DType dtype, Use use) {
  use(AnyElement{dtype == DType::kBfloat16});
}

MOE_INLINE uint16_t rounded(AnyElement element, float value) {
  return element.is_bfloat16 ? Bfloat16::encode(value) : Float16::encode(value);
}

MOE_INLINE void dpas(const Block& block, AnyElement element, const Fragment& left, int half, const Fragment& right,
                     Floats& sums) {
  MOE_KEEP_LOOP
  for (int i = 0; i < 8; i++) {
    const float mine = element.decode(left[8 * half + i]);
    float sum = sums[i];
    MOE_KEEP_LOOP
    for (int k = 0; k < kSide; k++) {
      sum = sycl::fma(sycl::group_broadcast(block.sub_group(), mine, k), element.decode(right[k]), sum);
    }
    sums[i] = sum;
  }
}

MOE_INLINE void check_message(const Block& block, const Surface& surface, int x) {
  if (!is_surface(surface.base, surface.width, surface.height, surface.pitch) || x % 4) block.reject_emulated();
}

// Null outside the surface.
template <class T>
MOE_INLINE T* element_at(const Surface& surface, int x, int y) {
  const bool inside = 0 <= x && x < surface.width && 0 <= y && y < surface.height;
  return inside ? reinterpret_cast<T*>(surface.base + int64_t{y} * surface.pitch + x) : nullptr;
}

template <class T>
MOE_INLINE T read(const Surface& surface, int x, int y) {
  const T* const element = element_at<T>(surface, x, y);
  return element ? *element : 0;
}

template <int kCount>
MOE_INLINE void load_columns(const Block& block, const Surface& from, int x, int y, Fragment (&to)[2][kCount]) {
  check_message(block, from, x);
  constexpr int kRows = kCount * kSide;
  MOE_KEEP_LOOP
  for (int i = 0; i < 2 * kRows; i++) {
    const int column = i / kRows * kSide + block.lane();
    reinterpret_cast<uint16_t*>(to)[i] = read<uint16_t>(from, x + 2 * column, y + i % kRows);
  }
}

MOE_INLINE void load_paired_columns(const Block& block, const Surface& from, int x, int y, Fragment& upper,
                                    Fragment& lower) {
  check_message(block, from, x);
  MOE_KEEP_LOOP
  for (int i = 0; i < kSide; i++) {
    upper[i] = read<uint16_t>(from, x + 2 * block.lane(), y + i);
    lower[i] = read<uint16_t>(from, x + 2 * block.lane(), y + kSide + i);
  }
}

template <class To>
MOE_INLINE void load_rows(const Block& block, const Surface& from, int x, int y, To& to) {
  check_message(block, from, x);
  MOE_KEEP_LOOP
  for (int i = 0; i < 16; i++) reinterpret_cast<uint16_t*>(&to)[i] = read<uint16_t>(from, x + 2 * i, y + block.lane());
}

MOE_INLINE void store_columns(const Block& block, const Surface& to, int x, int y, const Shorts& from) {
  check_message(block, to, x);
  MOE_KEEP_LOOP
  for (int i = 0; i < 8; i++) {
    if (uint16_t* const element = element_at<uint16_t>(to, x + 2 * block.lane(), y + i)) *element = from[i];
  }
}

MOE_INLINE void prefetch(const Block& block, const Surface& from, int x, int) { check_message(block, from, x); }

MOE_INLINE void arrive() {}
MOE_INLINE void wait() {}

}  // namespace moe::xpu::xmx
