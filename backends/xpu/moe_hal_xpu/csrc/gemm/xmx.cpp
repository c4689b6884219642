// The tiled GEMM on the XMX units, for bf16 and fp16. A sub-group's patch is four accumulators of 8 x 16.
//
// The CPU device cannot run this, so all but the multiplication itself is the code that the vector kernel runs, and
// it stays off until moe_hal_xpu.xmx has compared the two on the card.

#include <atomic>

#include "gemm/tiling.h"

namespace moe::xpu {

namespace experimental = sycl::ext::oneapi::experimental;
namespace matrix = experimental::matrix;

// The shape that Xe-HPC, Xe2 and Xe3 multiply.
constexpr int kXmxRows = 8, kXmxColumns = 16, kXmxDepth = 16;

template <class Format, class Element>
class XmxEngine {
 public:
  using Number = Format;
  using Dense = WeightReader<Format>;

  MOE_INLINE explicit XmxEngine(const Block& block) {
    for_each_sum([&](int r, int c) { matrix::joint_matrix_fill(block.sub_group(), sums_[r][c], 0.0f); });
  }

  MOE_INLINE void add_product(const Block& block, Panels<Number>& panels, Patch patch) {
    const sycl::sub_group lanes = block.sub_group();
    MOE_UNROLL
    for (int word = 0; word < Panels<Number>::kDepthWords; word += kXmxDepth / 2) {
      Left left[kDown];
      Right right[kAcross];
      MOE_UNROLL
      for (int r = 0; r < kDown; r++) {
        const auto from = local<Element>(&panels.left(patch.row + r * kXmxRows, word));
        matrix::joint_matrix_load(lanes, left[r], from, kXmxDepth);
      }
      MOE_UNROLL
      for (int c = 0; c < kAcross; c++) {
        const auto from = local<Element>(&panels.right(patch.column + c * kXmxColumns, word));
        matrix::joint_matrix_load(lanes, right[c], from, 2 * kXmxColumns);
      }
      for_each_sum([&](int r, int c) { matrix::joint_matrix_mad(lanes, sums_[r][c], left[r], right[c], sums_[r][c]); });
    }
  }

  MOE_INLINE void store(const Block& block, TileSums& to, Patch patch) {
    for_each_sum([&](int r, int c) {
      const auto corner = local<float>(&to[patch.row + r * kXmxRows][patch.column + c * kXmxColumns]);
      matrix::joint_matrix_store(block.sub_group(), sums_[r][c], corner, kTileColumns, matrix::layout::row_major);
    });
  }

 private:
  static_assert(2 * Panels<Number>::kLeftWords == kXmxDepth && Panels<Number>::kRightColumns == kXmxColumns);
  static constexpr int kDown = kPatchRows / kXmxRows, kAcross = kPatchColumns / kXmxColumns;
  using Left =
      matrix::joint_matrix<sycl::sub_group, Element, matrix::use::a, kXmxRows, kXmxDepth, matrix::layout::row_major>;
  using Right = matrix::joint_matrix<sycl::sub_group, Element, matrix::use::b, kXmxDepth, kXmxColumns,
                                     matrix::layout::ext_intel_packed>;

  template <class T>
  MOE_INLINE static auto local(void* at) {
    using namespace sycl::access;
    return sycl::address_space_cast<address_space::local_space, decorated::no>(static_cast<T*>(at));
  }

  template <class Use>
  MOE_INLINE static void for_each_sum(Use use) {
    MOE_UNROLL
    for (int i = 0; i < kDown * kAcross; i++) use(i / kAcross, i % kAcross);
  }

  matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kXmxRows, kXmxColumns> sums_[kDown][kAcross];
};

template <class Format, class Element, class Reader, class Schedule>
constexpr sycl::aspect kAspectOf<TiledGemm<XmxEngine<Format, Element>, Reader, Schedule>> =
    sycl::aspect::ext_intel_matrix;

namespace {

using Bfloat16Engine = XmxEngine<Bfloat16, sycl::ext::oneapi::bfloat16>;
using Float16Engine = XmxEngine<Float16, sycl::half>;

constexpr auto kNowhere = experimental::architecture::unknown;
// For bf16 and for fp16. A machine may have cards of several kinds, and the comparison vouches for one.
std::atomic<experimental::architecture> enabled_on[2] = {kNowhere, kNowhere};

experimental::architecture architecture_of(const sycl::queue& queue) {
  return queue.get_device().get_info<experimental::info::device::architecture>();
}

bool has_our_shape(const sycl::device& card, matrix::matrix_type type) {
  if (!card.is_gpu() || !card.has(sycl::aspect::ext_intel_matrix)) return false;
  const auto shapes = card.get_info<experimental::info::device::matrix_combinations>();
  return std::any_of(shapes.begin(), shapes.end(), [&](const matrix::combination& shape) {
    return shape.atype == type && shape.ctype == matrix::matrix_type::fp32 && shape.nsize == kXmxColumns &&
           shape.ksize == kXmxDepth && (shape.max_msize >= kXmxRows || shape.msize == kXmxRows);
  });
}

}  // namespace

// Turns the XMX kernel on for cards like the queue's, if they can run it, or off for null. It gives 1 for on.
MOE_EXPORT int64_t moe_xpu_enable_xmx(const sycl::queue* queue, int is_fp16) {
  enabled_on[is_fp16] = kNowhere;
  return Device::reporting_errors([&]() -> int64_t {
    const auto type = is_fp16 ? matrix::matrix_type::fp16 : matrix::matrix_type::bf16;
    if (queue && has_our_shape(queue->get_device(), type)) enabled_on[is_fp16] = architecture_of(*queue);
    return enabled_on[is_fp16] != kNowhere;
  });
}

bool can_use_xmx(DType dtype, const Device& device) {
  const experimental::architecture enabled = enabled_on[dtype == DType::kFloat16];
  return dtype != DType::kFloat32 && enabled != kNowhere && enabled == architecture_of(device.queue());
}

void multiply_xmx(const Product& product, Device& device) {
  if (product.rows.dtype == DType::kBfloat16) return multiply_with<Bfloat16Engine>(product, device);
  multiply_with<Float16Engine>(product, device);
}

void weight_grad_xmx(const GroupedWeightGradArgs& args, Device& device) {
  if (args.rows.dtype == DType::kBfloat16) return weight_grad_with<Bfloat16Engine>(args, device);
  weight_grad_with<Float16Engine>(args, device);
}

}  // namespace moe::xpu
