// A made-up vendor, whose runtime says `toyGetDevice` for `cudaGetDevice`, and whose cards have NVIDIA's `mma.sync`.
#pragma once

#ifdef __TOYCC__
#include <toy_runtime.h>
#define MOE_RUNTIME(name) toy##name
#define MOE_HALF _Float16
#endif

#include "moe_hal/cuda_dialect/mma_sync.h"

namespace moe::cuda_dialect {
using MatrixInstruction = MmaSync;
}
