// The few names that differ among the compilers of the CUDA dialect.
//
// A vendor's dialect.h includes its runtime and defines MOE_RUNTIME(name), which gives that runtime's name for CUDA's
// `cuda<name>`, and MOE_HALF if its cards convert fp16. For the emulator and for nvcc it leaves both to this header.
#pragma once

// Bad indices must trip their assertion whatever the SDK's defaults.
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <stdio.h>

#if defined(MOE_DIALECT_SIMT)
#include "moe_hal/simt/simt.h"
#define MOE_RUNTIME(name) ::simt::name
#elif defined(MOE_DIALECT_CUDA)
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define MOE_RUNTIME(name) cuda##name
#define MOE_HALF __half
#elif !defined(MOE_RUNTIME)
#error "dialect.h must include its runtime and define MOE_RUNTIME before it includes moe_hal's headers"
#endif

#define MOE_INLINE __host__ __device__ __forceinline__
#define MOE_DEVICE __device__ __forceinline__

#ifdef MOE_DIALECT_SIMT
#define MOE_SHARED(Type, name) Type& name = *static_cast<Type*>(::simt::shared_memory())
#define MOE_LAUNCH(entry, blocks, threads, Shared, stream, argument) \
  ::simt::launch(blocks, threads, sizeof(Shared), [&] { entry(argument); })
#define MOE_REJECT_INDEX() ::simt::trip_assertion()
#define MOE_INDEX_WAS_REJECTED() ::simt::take_assertion()
#else
#define MOE_SHARED(Type, name) __shared__ Type name
#define MOE_LAUNCH(entry, blocks, threads, Shared, stream, argument) entry<<<blocks, threads, 0, stream>>>(argument)
// The kernel words the failure itself, since a vendor's `assert` may stop it without a word.
#define MOE_REJECT_INDEX()                                                                          \
  do {                                                                                              \
    printf("moe_hal: assertion failed: an id, expert_map entry, slot or offset is out of range\n"); \
    assert(false && "moe_hal: an index is out of range");                                           \
  } while (false)
#define MOE_INDEX_WAS_REJECTED() false
#define MOE_UNROLL_ON_GPU MOE_UNROLL
#endif
