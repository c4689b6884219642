// What the XMX kernel's instructions take and give, and the terms that Intel's specification sets on block messages.
#pragma once

#include "device.h"

// A card's registers need every index known, and every call inlined. The CPU device compiles loops and calls far
// sooner, and its compiler crashes if the main loop is inlined beside a barrier.
#ifdef MOE_XMX_MODELLED
#define MOE_XMX_UNROLL MOE_KEEP_LOOP
#define MOE_XMX_CALL inline __attribute__((noinline))
#else
#define MOE_XMX_UNROLL MOE_UNROLL
#define MOE_XMX_CALL MOE_INLINE
#endif

namespace moe::xpu::xmx {

#ifdef MOE_XMX_MODELLED
// Loops index these, which suits an array better than a built-in vector.
template <class T, int kCount>
struct Vector {
  T elements[kCount];
  MOE_INLINE T& operator[](int index) { return elements[index]; }
  MOE_INLINE T operator[](int index) const { return elements[index]; }
};
#else
template <class T, int kCount>
using Vector __attribute__((ext_vector_type(kCount))) = T;
#endif
using Shorts = Vector<uint16_t, 8>;
using Words = Vector<uint32_t, 8>;
using Floats = Vector<float, 8>;

// One lane's share of 16 x 16 numbers of 16 bits. In a left operand a lane has one depth of 16 rows, and in a right
// operand it has 16 depths of one column.
constexpr int kSide = 16;
using Fragment = Vector<uint16_t, kSide>;
static_assert(kSide == kLanes);

// A matrix as a block message sees it. Loads give zeros outside it, and stores and prefetches do nothing there.
struct Surface {
  char* base;
  int32_t width, height, pitch;  // In bytes, rows and bytes.
};

constexpr int kBaseAlignment = 64;

// The restrictions of cl_intel_subgroup_2d_block_io.
MOE_INLINE bool is_surface(const void* base, int64_t width, int64_t height, int64_t pitch) {
  constexpr int64_t kLeastWidth = 64, kMost = 1 << 24;
  return reinterpret_cast<uintptr_t>(base) % kBaseAlignment == 0 && kLeastWidth <= width && width % 4 == 0 &&
         width <= pitch && pitch <= kMost && pitch % 16 == 0 && 0 < height && height <= kMost;
}

}  // namespace moe::xpu::xmx
