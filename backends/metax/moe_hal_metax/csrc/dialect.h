// All that is MetaX's own: the runtimes of MACA and HPCC, and the matrix instruction.
#pragma once

#if defined(MOE_DIALECT_MACA)
#include <mcr/mc_runtime.h>
#define MOE_RUNTIME(name) mc##name
#elif defined(MOE_DIALECT_HPCC)
#include <hcr/hc_runtime.h>
#define MOE_RUNTIME(name) hc##name
#endif

// The builtins exist only in the compiler's pass for the card.
#if defined(__HPCC_ARCH__)
#define MOE_HALF _Float16
#define MOE_MMA(type) __builtin_htc_mma_16x16x16##type
#elif defined(__MACA_ARCH__)
#define MOE_HALF _Float16
#define MOE_MMA(type) __builtin_mxc_mma_16x16x16##type
#endif

#include "moe_hal/cuda_dialect/device.h"
#include "moe_hal/gpu/packed.h"
#if defined(MOE_DIALECT_CUDA)
#include "moe_hal/cuda_dialect/mma_sync.h"
#elif defined(MOE_DIALECT_SIMT)
#include "moe_hal/simt/matrix.h"
#endif

namespace moe::cuda_dialect {

typedef float FourFloats __attribute__((vector_size(16)));

#if defined(MOE_MMA)
typedef _Float16 FourHalves __attribute__((vector_size(8)));  // Either builtin takes these, whatever the bits mean.
#elif defined(MOE_DIALECT_SIMT)
typedef uint16_t FourHalves __attribute__((vector_size(8)));

// As MetaX's mcoplib and mcTVM lay them out.
struct MetaxFragments {
  static constexpr int kLanes = 64, kColumns = 16;
  static simt::Element a(int lane, int i) { return {lane % 16, 4 * (lane / 16) + i}; }
  static simt::Element b(int lane, int i) { return {4 * (lane / 16) + i, lane % 16}; }
  static simt::Element c(int lane, int i) { return {4 * (lane / 16) + i, lane % 16}; }
};

template <class Half>
FourFloats modelled_mma(FourHalves a, FourHalves b, FourFloats c) {
  float sums[] = {c[0], c[1], c[2], c[3]};
  simt::multiply_matrices<MetaxFragments, Half>(&a, &b, sums);
  return bit_cast<FourFloats>(Packed<Float32, 4>::encode(sums));
}
inline constexpr auto modelled_bf16 = modelled_mma<Bfloat16>, modelled_f16 = modelled_mma<Float16>;
#define MOE_MMA(type) modelled_##type
#endif

struct MetaxMma {
  static constexpr int kLanes = 64;
  MOE_DEVICE static int line(int lane) { return lane % 16; }
  MOE_DEVICE static int quarter(int lane) { return lane / 16; }
  MOE_DEVICE static int sum_row(int lane, int i) { return 4 * (lane / 16) + i; }
  MOE_DEVICE static int sum_column(int lane, int) { return lane % 16; }

  template <class Half>
  MOE_DEVICE static void multiply(const Packed<Half, 4> (&row)[1], Packed<Half, 4> column, float (&sums)[4]) {
#ifdef MOE_MMA
    const auto a = bit_cast<FourHalves>(row[0]), b = bit_cast<FourHalves>(column);
    const FourFloats c = {sums[0], sums[1], sums[2], sums[3]};
    const FourFloats result = std::is_same_v<Half, Bfloat16> ? MOE_MMA(bf16)(a, b, c) : MOE_MMA(f16)(a, b, c);
    MOE_UNROLL
    for (int i = 0; i < 4; i++) sums[i] = result[i];
#endif
  }
};

#ifdef MOE_DIALECT_CUDA
using MatrixInstruction = MmaSync;
#else
using MatrixInstruction = MetaxMma;
#endif

}  // namespace moe::cuda_dialect
