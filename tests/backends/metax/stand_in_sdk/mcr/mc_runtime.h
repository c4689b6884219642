// Stands in for MACA's runtime, so that clang can take the kernels as HIP for AMD's gfx90a. Like mxcc, that is a clang
// with separate passes for the host and the card, whose warps have 64 lanes and a 16 by 16 by 16 instruction.
#pragma once

#include <stddef.h>

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, blocks) __attribute__((amdgpu_flat_work_group_size(1, threads)))

struct dim3 {
  unsigned x, y = 1, z = 1;
  __host__ __device__ dim3(unsigned size) : x(size) {}
};
#define threadIdx dim3(__builtin_amdgcn_workitem_id_x())
#define blockIdx dim3(__builtin_amdgcn_workgroup_id_x())

using mcStream_t = void*;
enum mcError_t { mcSuccess };
mcError_t mcGetDevice(int*), mcSetDevice(int), mcGetLastError();
const char* mcGetErrorString(mcError_t);

extern "C" {
int __hipPushCallConfiguration(dim3, dim3, size_t, mcStream_t);
__device__ void __syncthreads(), __assert_fail(const char*, const char*, unsigned, const char*);
__device__ int atomicAdd(int*, int), printf(const char*, ...);
__device__ float expf(float), erfcf(float), log1pf(float), sqrtf(float);
}

#ifdef __HIP_DEVICE_COMPILE__
#define __MACA_ARCH__ 1000
#define __builtin_mxc_mma_16x16x16f16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define __builtin_mxc_mma_16x16x16bf16 __builtin_mxc_mma_16x16x16f16
#endif
