// The C ABI between moe_hal.native.binding and a native backend.
//
// A backend exports each kernel that it has as
//     MOE_EXPORT int64_t moe_<kernel>(const <Kernel>Args*, const Launch*)
// which returns a Status or, having done nothing, the positive number of scratch bytes to call it again with.
// Every field is 8 bytes wide. The kernels' meaning and their terms are in moe_hal/backend/contract.py.
//
// The binding offers the most scratch that a call with the same signature has asked for, so a kernel is usually called
// once, and may be given more than it needs.
#pragma once

#include <cstdint>

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))

// Marks what kernels call. A GPU dialect defines it first, with its own qualifiers.
#ifndef MOE_INLINE
#define MOE_INLINE inline __attribute__((always_inline))
#endif

namespace moe {

enum Status : int64_t {
  kOk = 0,
  kBadIndex = -1,  // Only for tensors on the host; a device trips an assertion.
  kFailed = -2,    // The backend's `const char* moe_last_error()` then says why.
  kDeclined = -3,  // The kernel has written nothing, and the core does this call another way.
};

enum class DType : int64_t { kFloat32, kBfloat16, kFloat16, kByte, kInt16, kInt32, kInt64 };
enum class Format : int64_t { kDense, kFp8, kInt4, kMxfp4, kInt8, kNvfp4 };
enum class Score : int64_t { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class ActivationKind : int64_t { kSilu, kGelu, kGeluTanh, kGptOss, kRelu2, kRelu, kGeluUngated, kSiluUngated };

// Switches over formats and activations list every case and have no default, so -Wswitch finds each one that a new
// case must join. A backend is only sent those that it names in its `Kernels`.
MOE_INLINE constexpr bool has_nibbles(Format format) {
  switch (format) {
    case Format::kDense:
    case Format::kFp8:
    case Format::kInt8:
      return false;
    case Format::kInt4:
    case Format::kMxfp4:
    case Format::kNvfp4:
      return true;
  }
  __builtin_unreachable();
}

MOE_INLINE constexpr int64_t bytes_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kByte ? 1 : dtype == DType::kInt64 ? 8 : 2;
}

MOE_INLINE constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
MOE_INLINE constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// Up to three axes; those that a tensor lacks come last, with size 1. Strides count elements.
struct Tensor {
  void* data;  // Null for an argument that was left out.
  DType dtype;
  int64_t size[3];
  int64_t stride[3];

  MOE_INLINE explicit operator bool() const { return data != nullptr; }
  MOE_INLINE int64_t count() const { return size[0] * size[1] * size[2]; }
  template <class T>
  MOE_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  // An element of contiguous int32 or int64 ids.
  MOE_INLINE int64_t id(int64_t index) const {
    return dtype == DType::kInt64 ? as<int64_t>()[index] : as<int32_t>()[index];
  }
};

// moe_hal.backend.Weight describes the fields.
struct Weight {
  Format format;
  Tensor data, scale, zeros;
  int64_t block_rows, block_columns, parts;
  int64_t quantize_activations = 0;  // 1 if the rows that meet this weight may be rounded to 8 bits.
  Tensor factor = {};                // Only NVFP4 has one, and then `zeros` is left out.

  MOE_INLINE bool has_nibbles() const { return moe::has_nibbles(format); }
  MOE_INLINE int64_t experts() const { return data.size[0]; }
  MOE_INLINE int64_t rows() const { return data.size[1]; }
  MOE_INLINE int64_t columns() const { return has_nibbles() ? 2 * data.size[2] : data.size[2]; }
  MOE_INLINE float factor_of(int64_t expert, int64_t row) const {
    const bool second_half = factor.size[1] == 2 && 2 * row >= rows();
    return factor ? factor.as<float>()[expert * factor.stride[0] + second_half * factor.stride[1]] : 1.0f;
  }
};

// Both factors are left out for no adapter.
struct Lora {
  Tensor a, b;
  double scale;
};

struct Activation {
  ActivationKind kind;
  double clamp;  // Infinity for none.
  int64_t interleaved;
  double alpha, beta;  // Of kGptOss.

  MOE_INLINE bool gated() const {
    switch (kind) {
      case ActivationKind::kSilu:
      case ActivationKind::kGelu:
      case ActivationKind::kGeluTanh:
      case ActivationKind::kGptOss:
        return true;
      case ActivationKind::kRelu2:
      case ActivationKind::kRelu:
      case ActivationKind::kGeluUngated:
      case ActivationKind::kSiluUngated:
        return false;
    }
    __builtin_unreachable();
  }
};

struct Launch {
  void* stream;
  int64_t device_index;
  int64_t threads;
  void* scratch;  // Dirty, and aligned to 64 bytes.
  int64_t scratch_bytes;
};

// Cuts a launch's scratch into arrays. Take them all, then return `needed()` if it `falls_short()`.
class Scratch {
 public:
  explicit Scratch(const Launch& launch) : launch_(launch) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t start = needed_;
    needed_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return falls_short() ? nullptr : reinterpret_cast<T*>(static_cast<char*>(launch_.scratch) + start);
  }
  bool falls_short() const { return needed_ > launch_.scratch_bytes; }
  int64_t needed() const { return needed_; }

 private:
  static constexpr int64_t kAlignment = 64;
  const Launch& launch_;
  int64_t needed_ = 0;
};

struct SelectTopkArgs {
  Tensor values, out;
};

struct SortRoutesArgs {
  Tensor ids, expert_map, order, offsets, slots, block_experts, length;
  int64_t block_size;
};

struct GatherRowsArgs {
  Tensor x, routes, out;
  int64_t top_k;
};

struct CombineRowsArgs {
  Tensor rows, slots, weights, out;
};

struct GroupedGemmArgs {
  Tensor rows, offsets, bias, out;
  Weight weight;
  int64_t untransposed;
};

struct GroupedWeightGradArgs {
  Tensor grad, rows, offsets, out;
};

struct AuxLossArgs {
  Tensor probs, counts, out;
  double factor;
};

struct FusedRouteArgs {
  Tensor logits, bias, mask, replay, weights, ids;
  Score score;
  int64_t renormalize;
  double scale;
  int64_t group_count, group_keep, group_best;  // All 0 without groups.
};

struct FusedPermuteArgs {
  SortRoutesArgs sort;
  Tensor x, rows;
};

struct FusedExpertsArgs {
  Tensor x, weights, ids, expert_map, b13, b2, out, preactivation;
  Weight w13, w2;
  Activation activation;
};

struct FusedLoraExpertsArgs {
  FusedExpertsArgs experts;
  Lora lora13, lora2;
};

struct FusedActivationGradArgs {
  Tensor preactivation, grad_hidden, weights, grad_preactivation, weighted_hidden, grad_weights;
  Activation activation;
};

constexpr int64_t kNoExpert = -1;
constexpr int64_t kBadExpert = -2;

// A route's local expert, kNoExpert if it has none here, or kBadExpert if its id or map entry is out of range.
MOE_INLINE int64_t local_expert(const Tensor& ids, const Tensor& expert_map, int64_t experts, int64_t route) {
  int64_t id = ids.id(route);
  if (expert_map && id != kNoExpert) {
    if (id < 0 || id >= expert_map.size[0]) return kBadExpert;
    id = expert_map.as<int32_t>()[id];
  }
  return id < kNoExpert || id >= experts ? kBadExpert : id;
}

}  // namespace moe
