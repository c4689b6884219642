// The XMX kernel's own source, with joint_matrix replaced by loops that follow its specification. That checks the
// 16-bit panels and every address that the kernel gives the matrix units, though not the units themselves.

#include "gemm/tiling.h"

namespace moe::xpu {

struct NeedsMatrixUnits {
  using Shared = NoShared;
  void operator()(const Block&, Shared&) const {}
};
template <>
constexpr sycl::aspect kAspectOf<NeedsMatrixUnits> = sycl::aspect::ext_intel_matrix;

}  // namespace moe::xpu

namespace sycl::ext::oneapi::experimental::matrix {

// An operand is read where it lies, and each lane keeps one column of an accumulator.
template <class Group, class T, use kUse, size_t kRows, size_t kColumns, layout kLayout = layout::dynamic>
struct plain_matrix {
  static constexpr size_t rows = kRows, columns = kColumns;
  const T* data;
  size_t stride;
  float sums[kUse == use::accumulator ? kRows : 1];

  float at(size_t row, size_t column) const {
    static_assert(kLayout == layout::row_major || kLayout == layout::ext_intel_packed);
    return kLayout == layout::row_major ? data[row * stride + column] : data[row / 2 * stride + 2 * column + row % 2];
  }
};

template <class Sums>
void plain_fill(sub_group, Sums& matrix, float value) {
  for (float& sum : matrix.sums) sum = value;
}

template <class Matrix, class Pointer>
void plain_load(sub_group, Matrix& matrix, Pointer from, size_t stride) {
  matrix.data = from.get();
  matrix.stride = stride;
}

template <class Sums, class Left, class Right>
void plain_mad(sub_group lanes, Sums& result, const Left& left, const Right& right, const Sums& before) {
  for (size_t row = 0; row < Left::rows; row++) {
    float sum = before.sums[row];
    MOE_KEEP_LOOP  // Unrolled, it takes the CPU device several times as long to compile.
        for (size_t k = 0; k < Left::columns; k++) sum += left.at(row, k) * right.at(k, lanes.get_local_linear_id());
    result.sums[row] = sum;
  }
}

template <class Sums, class Pointer>
void plain_store(sub_group lanes, const Sums& matrix, Pointer to, size_t stride, layout) {
  for (size_t row = 0; row < Sums::rows; row++) to[row * stride + lanes.get_local_linear_id()] = matrix.sums[row];
}

}  // namespace sycl::ext::oneapi::experimental::matrix

#define joint_matrix plain_matrix
#define joint_matrix_fill plain_fill
#define joint_matrix_load plain_load
#define joint_matrix_mad plain_mad
#define joint_matrix_store plain_store
#define ext_intel_matrix fp16
// SYCL knows kernels by name, and the real ones are in the process too.
#define XmxEngine PlainEngine
#include "gemm/xmx.cpp"

namespace moe::xpu {

MOE_EXPORT int64_t moe_grouped_gemm(const GroupedGemmArgs* args, const Launch* launch) {
  return Device::serve(*launch, [&](Scratch&, Device& device) { multiply_xmx(product_of(*args), device); });
}

MOE_EXPORT int64_t moe_grouped_weight_grad(const GroupedWeightGradArgs* args, const Launch* launch) {
  return Device::serve(*launch, [&](Scratch&, Device& device) { weight_grad_xmx(*args, device); });
}

// SYCL refuses this launch on the CPU device, by throwing.
MOE_EXPORT int64_t moe_select_topk(const SelectTopkArgs*, const Launch* launch) {
  return Device::serve(*launch, [&](Scratch&, Device& device) { device.run(1, NeedsMatrixUnits{}); });
}

}  // namespace moe::xpu
