// Which products the XMX kernel takes, and how it is launched on them.

#include "xmx/xmx.h"

#include <atomic>

#include "xmx/kernel.h"
#include "xmx/matrix_schedule.h"

namespace moe::xpu::xmx {
namespace {

namespace experimental = sycl::ext::oneapi::experimental;

constexpr auto kNowhere = experimental::architecture::unknown;
// For bf16 and for fp16. A machine may have cards of several kinds, and the check at load vouches for one.
std::atomic<experimental::architecture> enabled_on[2] = {kNowhere, kNowhere};

// A place in kChoices, or one of these.
constexpr int kByRule = -1, kVectorUnits = kChoiceCount;
std::atomic<int> forced = kByRule;
std::atomic<int> used = 0;  // A bit for each place.

#ifdef MOE_XMX_MODELLED
experimental::architecture architecture_of(const sycl::queue&) { return experimental::architecture::x86_64; }
bool has_our_instructions(const sycl::device&, bool) { return true; }
#else
experimental::architecture architecture_of(const sycl::queue& queue) {
  return queue.get_device().get_info<experimental::info::device::architecture>();
}

// The cards that multiply 16 columns at once, Xe-HPC and later, are those that have block messages.
bool has_our_instructions(const sycl::device& card, bool is_fp16) {
  namespace matrix = experimental::matrix;
  if (!card.is_gpu() || !card.has(sycl::aspect::ext_intel_matrix)) return false;
  const auto type = is_fp16 ? matrix::matrix_type::fp16 : matrix::matrix_type::bf16;
  const auto shapes = card.get_info<experimental::info::device::matrix_combinations>();
  return std::any_of(shapes.begin(), shapes.end(), [&](const matrix::combination& shape) {
    return shape.atype == type && shape.ctype == matrix::matrix_type::fp32 && shape.nsize == kSide &&
           shape.ksize == kSide && (shape.max_msize >= 8 || shape.msize == 8);
  });
}
#endif

bool is_on(DType dtype, const Device& device) {
  const experimental::architecture enabled = enabled_on[dtype == DType::kFloat16];
  return dtype != DType::kFloat32 && forced != kVectorUnits && enabled != kNowhere &&
         enabled == architecture_of(device.queue());
}

Tiling tiling_for(int64_t experts, int64_t rows, int64_t width, int least_patch) {
  const int choice = forced;
  const bool obeys = 0 <= choice && choice < kChoiceCount && kChoices[choice].tiling.patch_height >= least_patch;
  const Choice& taken = obeys ? kChoices[choice] : by_rule(experts, rows, width, least_patch);
  used |= 1 << (&taken - kChoices);
  return taken.tiling;
}

// The matrices in a tensor's axes up to `last`. They have no base if block messages cannot reach them.
Stack stack_of(const Tensor& tensor, int last) {
  const int64_t bytes = bytes_of(tensor.dtype), width = tensor.size[last] * bytes, height = tensor.size[last - 1];
  const int64_t pitch = height > 1 ? tensor.stride[last - 1] * bytes : round_up(width, kBaseAlignment);
  const int64_t step = last == 2 && tensor.size[0] > 1 ? tensor.stride[0] * bytes : 0;
  if (tensor.stride[last] != 1 || step % kBaseAlignment || !is_surface(tensor.data, width, height, pitch)) return {};
  return {{tensor.as<char>(), static_cast<int32_t>(width), static_cast<int32_t>(height), static_cast<int32_t>(pitch)},
          step};
}

Surface surface_of(const Tensor& matrix) { return stack_of(matrix, 1).first; }

// A contiguous result, if each sub-group can store its sums as they are.
Surface plain_result(const Tensor& out, int64_t rows, int64_t columns, DType operands, const Tiling& tiling) {
  if (out.dtype != operands || tiling.splits > 1) return {};
  return surface_of({out.data, out.dtype, {rows, columns, 1}, {columns, 1, 1}});
}

// Calls `use` with the weight's operand.
template <class Use>
auto with_columns(const Product& product, Use use) {
  return with_weight_type(product.weight, [&](auto number) {
    using Number = decltype(number);
    if constexpr (WeightReader<Number>::kScaled) {
      return product.untransposed ? use(DecodedColumns<Number, Lies::kAcross>(product.weight))
                                  : use(DecodedColumns<Number, Lies::kAlong>(product.weight));
    } else {
      return product.untransposed ? use(DenseColumns<Lies::kAcross>{}) : use(DenseColumns<Lies::kAlong>{});
    }
  });
}

template <int kHeight, class Columns>
void launch(const Product& product, const Columns& columns, const Tiling& tiling, Device& device) {
  using Schedule = RowSchedule<Neighbours::kShareRows>;
  const Schedule schedule(product, tiling.height(), tiling.width());
  const Surface out = product.bias || product.hidden
                          ? Surface{}
                          : plain_result(product.out, product.height(), product.width(), product.rows.dtype, tiling);
  const Surface rows = surface_of(product.rows);
  const Stack weights = stack_of(product.weight.data, 2);
  with_element(product.rows.dtype, [&](auto element) {
    const XmxGemm<decltype(element), kHeight, Lies::kAlong, Columns, Schedule> kernel{
        element, tiling, schedule, rows, weights, columns, out, Epilogue<Math>(product)};
    device.run<LargeEntry>(schedule.blocks(), kernel, tiling.sub_groups() * kLanes);
  });
}

}  // namespace

bool takes(Product product, const Device& device) {
  face_memory_order(product);
  if (!is_on(product.rows.dtype, device) || product.order) return false;
  if (!surface_of(product.rows).base || !stack_of(product.weight.data, 2).first.base) return false;
  // A message starts at a whole word, and the up projection at any column.
  if (product.untransposed && !Epilogue<Math>(product).has_runs_of(2)) return false;
  return with_columns(product, [](const auto& columns) { return columns.is_decodable(); });
}

bool takes(const GroupedWeightGradArgs& args, const Device& device) {
  return is_on(args.rows.dtype, device) && surface_of(args.grad).base && surface_of(args.rows).base;
}

void multiply(Product product, Device& device) {
  face_memory_order(product);
  with_columns(product, [&](auto columns) {
    // Only backward reads codes across the depth, and it has many rows.
    constexpr int kLeastPatch = decltype(columns)::kFrom == Side::kLeft ? kTallPatch : kShortPatch;
    const Tiling tiling = tiling_for(product.weight.experts(), product.likely_rows(), product.width(), kLeastPatch);
    tiling.patch_height == kTallPatch ? launch<kTallPatch>(product, columns, tiling, device)
                                      : launch<kLeastPatch>(product, columns, tiling, device);
  });
}

void weight_grad(const GroupedWeightGradArgs& args, Device& device) {
  const int64_t experts = args.offsets.size[0], height = args.grad.size[1], width = args.rows.size[1];
  const Tiling tiling = tiling_for(experts, experts * height, width, kTallPatch);
  const MatrixSchedule schedule(Groups(args.offsets, args.rows.size[0]), tiling.height(),
                                ceil_div(width, tiling.width()), height);
  const Surface out = plain_result(args.out, experts * height, width, args.rows.dtype, tiling);
  with_element(args.rows.dtype, [&](auto element) {
    const XmxGemm<decltype(element), kTallPatch, Lies::kAcross, DenseColumns<Lies::kAcross>, MatrixSchedule> kernel{
        element,
        tiling,
        schedule,
        surface_of(args.grad),
        stack_of(args.rows, 1),
        {},
        out,
        Epilogue<Math>(args.out, width)};
    device.run<LargeEntry>(schedule.blocks(), kernel, tiling.sub_groups() * kLanes);
  });
}

// Turns the kernel on for cards like the queue's, if they can run it, or off for null. It gives 1 for on.
MOE_EXPORT int64_t moe_xpu_enable_xmx(const sycl::queue* queue, int is_fp16) {
  enabled_on[is_fp16] = kNowhere;
  return Device::reporting_errors([&]() -> int64_t {
    if (queue && has_our_instructions(queue->get_device(), is_fp16)) enabled_on[is_fp16] = architecture_of(*queue);
    return enabled_on[is_fp16] != kNowhere;
  });
}

// Null past the last.
MOE_EXPORT const char* moe_xpu_tiling_name(int index) {
  return index < kChoiceCount ? kChoices[index].name : index == kVectorUnits ? "vector" : nullptr;
}

MOE_EXPORT const char* moe_xpu_tiling_by_rule(int64_t experts, int64_t rows, int64_t width) {
  return by_rule(experts, rows, width, kShortPatch).name;
}

// The tilings launched since the last call.
MOE_EXPORT int moe_xpu_take_tilings_used() { return used.exchange(0); }

// Gives the index that was in force.
MOE_EXPORT int moe_xpu_force_tiling(int index) { return forced.exchange(index); }

}  // namespace moe::xpu::xmx
