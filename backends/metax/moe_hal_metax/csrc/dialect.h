// Maps the few names that differ among MACA, HPCC, NVIDIA's CUDA and the emulator. Every source includes it first.
#pragma once

// Bad indices must trip their assertion whatever the SDK's defaults.
#undef NDEBUG
#include <assert.h>
#include <math.h>

#if defined(MOE_DIALECT_MACA)
#include <mcr/mc_runtime.h>
#define MOE_RUNTIME(name) mc##name
#elif defined(MOE_DIALECT_HPCC)
#include <hcr/hc_runtime.h>
#define MOE_RUNTIME(name) hc##name
#elif defined(MOE_DIALECT_CUDA)
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define MOE_RUNTIME(name) cuda##name
#elif defined(MOE_DIALECT_SIMT)
#include "simt/simt.h"
#define MOE_RUNTIME(name) ::simt::name
#else
#error "define MOE_DIALECT_MACA, MOE_DIALECT_HPCC, MOE_DIALECT_CUDA or MOE_DIALECT_SIMT"
#endif

#if defined(__MACA_ARCH__) || defined(__HPCC_ARCH__)
#define MOE_HALF _Float16
#elif defined(MOE_DIALECT_CUDA)
#define MOE_HALF __half
#endif

#define MOE_INLINE __host__ __device__ __forceinline__
#define MOE_DEVICE __device__ __forceinline__

#ifdef MOE_DIALECT_SIMT
#define MOE_SHARED(Type, name) Type& name = *static_cast<Type*>(::simt::shared_memory())
#define MOE_LAUNCH(entry, blocks, threads, Shared, stream, argument) \
  ::simt::launch(blocks, threads, sizeof(Shared), [&] { entry(argument); })
#define MOE_REJECT_INDEX() ::simt::trip_assertion()
#define MOE_INDEX_WAS_REJECTED() ::simt::take_assertion()
#define MOE_UNROLL_ON_GPU
#else
#define MOE_SHARED(Type, name) __shared__ Type name
#define MOE_LAUNCH(entry, blocks, threads, Shared, stream, argument) entry<<<blocks, threads, 0, stream>>>(argument)
#define MOE_REJECT_INDEX() assert(false && "moe_hal: an id, expert_map entry, slot or offset is out of range")
#define MOE_INDEX_WAS_REJECTED() false
#define MOE_UNROLL_ON_GPU MOE_UNROLL
#endif
