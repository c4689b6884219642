// The instructions that only a card has, as Intel's SPIR-V extensions name them. model.h stands in on the CPU device.
//
// A whole sub-group calls each with the same surface and place. `x` counts bytes, and is a multiple of 4.
#pragma once

#include "xmx/registers.h"

#define MOE_SPIRV SYCL_EXTERNAL __attribute__((convergent))
// The element's bytes; the block's width, height and count; the surface; and the place.
#define MOE_SPIRV_SHAPE int, int, int, int
#define MOE_SPIRV_PLACE __attribute__((opencl_global)) void*, int, int, int, moe::xpu::xmx::Vector<int, 2>
#define MOE_SPIRV_REGISTERS __attribute__((opencl_private)) void*

MOE_SPIRV void __spirv_Subgroup2DBlockLoadINTEL(MOE_SPIRV_SHAPE, MOE_SPIRV_PLACE, MOE_SPIRV_REGISTERS);
MOE_SPIRV void __spirv_Subgroup2DBlockLoadTransformINTEL(MOE_SPIRV_SHAPE, MOE_SPIRV_PLACE, MOE_SPIRV_REGISTERS);
MOE_SPIRV void __spirv_Subgroup2DBlockLoadTransposeINTEL(MOE_SPIRV_SHAPE, MOE_SPIRV_PLACE, MOE_SPIRV_REGISTERS);
MOE_SPIRV void __spirv_Subgroup2DBlockPrefetchINTEL(MOE_SPIRV_SHAPE, MOE_SPIRV_PLACE);
MOE_SPIRV void __spirv_Subgroup2DBlockStoreINTEL(MOE_SPIRV_SHAPE, MOE_SPIRV_REGISTERS, MOE_SPIRV_PLACE);
MOE_SPIRV uint16_t __spirv_ConvertFToBF16INTEL(float);
MOE_SPIRV void __spirv_ControlBarrierArriveINTEL(int, int, int);
MOE_SPIRV void __spirv_ControlBarrierWaitINTEL(int, int, int);
MOE_SPIRV moe::xpu::xmx::Floats __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int, moe::xpu::xmx::Vector<short, 8>,
                                                                              moe::xpu::xmx::Vector<int, 8>,
                                                                              moe::xpu::xmx::Floats, int);

#define MOE_PLACE(surface, x, y)                                                                                     \
  (__attribute__((opencl_global)) void*)surface.base, surface.width, surface.height, surface.pitch, Vector<int, 2> { \
    x, y                                                                                                             \
  }

namespace moe::xpu::xmx {

// On the host: calls `use` with the operands' format.
template <class Use>
void with_element(DType dtype, Use use) {
  dtype == DType::kBfloat16 ? use(Bfloat16{}) : use(Float16{});
}

// One instruction, where `Bfloat16::encode` takes five.
MOE_INLINE uint16_t rounded(Bfloat16, float value) { return __spirv_ConvertFToBF16INTEL(value); }
MOE_INLINE uint16_t rounded(Float16, float value) { return Float16::encode(value); }

// sums[i] += row 8 half + i of `left` times this lane's column of `right`, for 8 rows and 16 depths.
template <class Element>
MOE_INLINE void dpas(const Block&, Element, const Fragment& left, int half, const Fragment& right, Floats& sums) {
  constexpr int kBothBfloat16 = 0x3000, kBothFloat16 = 0xc00;
  constexpr int kTypes = std::is_same_v<Element, Bfloat16> ? kBothBfloat16 : kBothFloat16;
  sums = __spirv_SubgroupMatrixMultiplyAccumulateINTEL(kSide, bit_cast<Vector<short, 8>>(half ? left.hi : left.lo),
                                                       bit_cast<Vector<int, 8>>(right), sums, kTypes);
}

// to[i][j] has, in lane l, column 16 i + l of the 16 rows from 16 j.
template <int kCount>
MOE_INLINE void load_columns(const Block&, const Surface& from, int x, int y, Fragment (&to)[2][kCount]) {
  __spirv_Subgroup2DBlockLoadINTEL(2, kSide, kSide * kCount, 2, MOE_PLACE(from, x >> 1, y), (MOE_SPIRV_REGISTERS)to);
}

// Lane l gets column l of 16 rows, and of the 16 below. Neighbouring rows share a word, as a right operand needs.
MOE_INLINE void load_paired_columns(const Block&, const Surface& from, int x, int y, Fragment& upper, Fragment& lower) {
  Words words[2];
  __spirv_Subgroup2DBlockLoadTransformINTEL(2, kSide, 2 * kSide, 1, MOE_PLACE(from, x >> 1, y),
                                            (MOE_SPIRV_REGISTERS)words);
  upper = bit_cast<Fragment>(words[0]);
  lower = bit_cast<Fragment>(words[1]);
}

// Lane l gets 32 bytes of row l.
template <class To>
MOE_INLINE void load_rows(const Block&, const Surface& from, int x, int y, To& to) {
  Words words;
  __spirv_Subgroup2DBlockLoadTransposeINTEL(4, 8, kSide, 1, MOE_PLACE(from, x >> 2, y), (MOE_SPIRV_REGISTERS)&words);
  to = bit_cast<To>(words);
}

// Lane l gives column l of 8 rows.
MOE_INLINE void store_columns(const Block&, const Surface& to, int x, int y, Shorts from) {
  __spirv_Subgroup2DBlockStoreINTEL(2, kSide, 8, 1, (MOE_SPIRV_REGISTERS)&from, MOE_PLACE(to, x >> 1, y));
}

// 64 bytes of 16 rows.
MOE_INLINE void prefetch(const Block&, const Surface& from, int x, int y) {
  __spirv_Subgroup2DBlockPrefetchINTEL(2, kSide, kSide, 2, MOE_PLACE(from, x >> 1, y));
}

// The two halves of a work-group's barrier. They keep its sub-groups in step, and order no memory.
constexpr int kWorkGroupScope = 2;
MOE_INLINE void arrive() { __spirv_ControlBarrierArriveINTEL(kWorkGroupScope, kWorkGroupScope, 0); }
MOE_INLINE void wait() { __spirv_ControlBarrierWaitINTEL(kWorkGroupScope, kWorkGroupScope, 0); }

}  // namespace moe::xpu::xmx
