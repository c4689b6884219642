// A CUDA driver that executes nothing, so that Triton's own loader and launcher run with no card. It answers as an H100
// would, refuses what the real driver's documentation forbids, and can tell a listener of each launch.
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

using Listener = void (*)(CUfunction, const unsigned* grid, unsigned threads, CUstream, void** parameters);

namespace {

constexpr int kMultiprocessors = 132;
constexpr int kSharedBytesOfBlock = 227 * 1024;
constexpr int kSharedBytesOfMultiprocessor = 228 * 1024;
constexpr int kMostThreads = 1024;
constexpr unsigned kLongestLaterGridAxis = 65535;
constexpr unsigned kLongestBox = 256;

Listener listener = nullptr;

template <typename Handle>
CUresult give_new(Handle* handle) {
  static std::atomic<uintptr_t> last{0};
  *handle = reinterpret_cast<Handle>(++last);
  return CUDA_SUCCESS;
}

template <typename Value>
CUresult give(Value* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

bool is_valid(const CUlaunchConfig& launch) {
  return launch.gridDimX <= INT32_MAX && std::max(launch.gridDimY, launch.gridDimZ) <= kLongestLaterGridAxis &&
         launch.blockDimX <= kMostThreads && launch.sharedMemBytes <= kSharedBytesOfBlock;
}

}  // namespace

extern "C" void stub_listen(Listener new_listener) { listener = new_listener; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters, void**) {
  if (!is_valid(*launch)) return CUDA_ERROR_INVALID_VALUE;
  const unsigned grid[] = {launch->gridDimX, launch->gridDimY, launch->gridDimZ};
  if (listener) listener(function, grid, launch->blockDimX, launch->hStream, parameters);
  return CUDA_SUCCESS;
}

// The map holds the address, the sizes and the strides, so that two launches can be compared byte for byte.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const bool aligned = reinterpret_cast<uintptr_t>(map) % 64 == 0 && reinterpret_cast<uintptr_t>(address) % 16 == 0 &&
                       std::all_of(strides, strides + rank - 1, [](cuuint64_t stride) { return stride % 16 == 0; });
  if (!aligned || std::any_of(box, box + rank, [](cuuint32_t side) { return side == 0 || side > kLongestBox; })) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *map = {};
  map->opaque[0] = reinterpret_cast<uintptr_t>(address);
  std::copy_n(strides, rank - 1, std::copy_n(sizes, rank, map->opaque + 1));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, kMultiprocessors);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, kSharedBytesOfBlock);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return give(value, kSharedBytesOfMultiprocessor);
    default:
      return give(value, 0);
  }
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kMostThreads : 0);
}

// Host memory passes for the card's.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return give(static_cast<CUdeviceptr*>(value), address);
}

CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the stub driver refuses this call"); }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give_new(context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, reinterpret_cast<CUcontext>(&listener)); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return give(value, size_t{0}); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give_new(module); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give_new(function); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return give(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
