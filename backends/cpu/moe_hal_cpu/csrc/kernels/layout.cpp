// Sorting routes, and moving rows into that order and back. Threads share the rows of the output.

#include "kernels/sort.h"
#include "pages.h"
#include "simd/line.h"

namespace moe::cpu {
namespace {

// Rows are summed this many vectors at a time, in registers.
constexpr int kCombineVectors = 4;

template <DType kDType>
void combine_token(const CombineRowsArgs& args, int64_t token) {
  const int64_t top_k = args.slots.size[1], width = args.out.size[1];
  const int32_t* slots = args.slots.as<int32_t>() + token * top_k;
  const float* weights = args.weights ? args.weights.as<float>() + token * top_k : nullptr;
  const Line out{Line::row_of(args.out, token).data, kDType, 1};
  const Line rows{args.rows.as<char>(), kDType, args.rows.stride[1]};
  const int64_t row_bytes = args.rows.stride[0] * bytes_of(kDType);

  const auto sum = [&](auto vectors, int64_t index, int count) __attribute__((always_inline)) {
    constexpr int kVectors = vectors;
    Floats totals[kVectors] = {};
    for (int64_t k = 0; k < top_k; k++) {
      if (slots[k] < 0) continue;
      const Line row{rows.data + slots[k] * row_bytes, kDType, kVectors == 1 ? rows.stride : 1};
      const Floats weight = splat(weights ? weights[k] : 1.0f);
      MOE_UNROLL
      for (int v = 0; v < kVectors; v++) totals[v] = fma(row.read(index + v * kLanes, count), weight, totals[v]);
    }
    MOE_UNROLL
    for (int v = 0; v < kVectors; v++) out.write(index + v * kLanes, count, totals[v]);
  };

  int64_t index = 0;
  for (; rows.stride == 1 && index + kCombineVectors * kLanes <= width; index += kCombineVectors * kLanes) {
    sum(std::integral_constant<int, kCombineVectors>{}, index, kLanes);
  }
  for (; index < width; index += kLanes) sum(std::integral_constant<int, 1>{}, index, lanes_for(width - index));
}

}  // namespace

MOE_EXPORT int64_t moe_sort_routes(const SortRoutesArgs* args, const Launch*) {
  const RouteSort sort{args->ids, args->expert_map, args->offsets.size[0]};
  const Range routes{0, args->ids.count()};
  int32_t* const order = args->order.as<int32_t>();
  int32_t* const offsets = args->offsets.as<int32_t>();
  if (!sort.count(routes, offsets)) return kBadIndex;
  const int32_t length = sort.to_starts(offsets, args->block_size);
  std::fill_n(order, args->order.size[0], static_cast<int32_t>(routes.end));
  sort.place(routes, offsets, order, args->slots.as<int32_t>());

  // The cursors have stopped at each run's end, short of its padding.
  for (int64_t e = 0; args->block_size > 1 && e < sort.experts; e++) {
    offsets[e] = static_cast<int32_t>(round_up(offsets[e], args->block_size));
  }
  if (args->block_experts) {
    int32_t* const owners = args->block_experts.as<int32_t>();
    int64_t block = 0;
    for (int32_t e = 0; e < sort.experts; e++) {
      while (block * args->block_size < offsets[e]) owners[block++] = e;
    }
    std::fill(owners + block, owners + args->block_experts.size[0], -1);
  }
  if (args->length) *args->length.as<int32_t>() = length;
  return kOk;
}

MOE_EXPORT int64_t moe_gather_rows(const GatherRowsArgs* args, const Launch* launch) {
  const int64_t width = args->out.size[1], bytes = bytes_of(args->out.dtype);
  prefer_huge_pages(args->out);
  parallel_for(team_size(*launch, args->out.count()), args->out.size[0], [&](int64_t row, int) {
    const int64_t route = args->routes.as<int32_t>()[row];
    char* const to = Line::row_of(args->out, row).data;
    if (route < 0 || route >= args->x.size[0] * args->top_k) {
      std::memset(to, 0, width * bytes);
    } else if (const Line from = Line::row_of(args->x, route / args->top_k); from.stride == 1) {
      std::memcpy(to, from.data, width * bytes);
    } else {
      Line::copy_elements(bytes, from.data, from.stride, to, 1, width);
    }
  });
  return kOk;
}

MOE_EXPORT int64_t moe_fused_permute(const FusedPermuteArgs* args, const Launch* launch) {
  if (const int64_t status = moe_sort_routes(&args->sort, launch)) return status;
  const GatherRowsArgs gather{args->x, args->sort.order, args->rows, args->sort.ids.size[1]};
  return moe_gather_rows(&gather, launch);
}

MOE_EXPORT int64_t moe_combine_rows(const CombineRowsArgs* args, const Launch* launch) {
  const int32_t* const slots = args->slots.as<int32_t>();
  const auto is_bad = [rows = args->rows.size[0]](int32_t slot) { return slot < -1 || slot >= rows; };
  if (std::any_of(slots, slots + args->slots.count(), is_bad)) return kBadIndex;

  prefer_huge_pages(args->out);
  const int threads = team_size(*launch, 1.0 * args->slots.count() * args->out.size[1]);
  with_float_dtype(args->rows.dtype, [&](auto dtype) {
    parallel_for(threads, args->out.size[0], [&](int64_t token, int) { combine_token<dtype>(*args, token); });
  });
  return kOk;
}

}  // namespace moe::cpu
