// NVIDIA's `mma.sync.m16n8k16`, from sm_80, as the `Instruction` of moe_hal/gpu/gemm/matrix_engine.h.
#pragma once

#include "moe_hal/cuda_dialect/device.h"
#include "moe_hal/gpu/packed.h"
#ifdef MOE_DIALECT_SIMT
#include "moe_hal/simt/matrix.h"
#endif

namespace moe::cuda_dialect {

#ifdef MOE_DIALECT_SIMT
// From "Matrix Fragments for mma.m16n8k16 with floating point type", in the PTX ISA.
struct MmaSyncFragments {
  static constexpr int kLanes = 32, kColumns = 8;
  static simt::Element a(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }
  static simt::Element b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
  static simt::Element c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
};
#endif

#define MOE_MMA_SYNC(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.words[0]), "r"(b.words[1]))

struct MmaSync {
  static constexpr int kLanes = 32;
  MOE_DEVICE static int line(int lane) { return lane / 4; }
  MOE_DEVICE static int quarter(int lane) { return lane % 4; }
  MOE_DEVICE static int sum_row(int lane, int i) { return lane / 4 + i / 2 * 8; }
  MOE_DEVICE static int sum_column(int lane, int i) { return lane % 4 * 2 + i % 2; }

  // An older card adds nothing, and so fails the check at load.
  template <class Half>
  MOE_DEVICE static void multiply(const Packed<Half, 4> (&rows)[2], [[maybe_unused]] Packed<Half, 4> b,
                                  [[maybe_unused]] float (&c)[4]) {
    [[maybe_unused]] const uint32_t a[4] = {rows[0].words[0], rows[1].words[0], rows[0].words[1], rows[1].words[1]};
#if defined(MOE_DIALECT_SIMT)
    simt::multiply_matrices<MmaSyncFragments, Half>(a, b.words, c);
#elif !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Half, Bfloat16>) {
      MOE_MMA_SYNC("bf16");
    } else {
      MOE_MMA_SYNC("f16");
    }
#endif
  }
};

}  // namespace moe::cuda_dialect
