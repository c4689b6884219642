// The experts' whole block: a sort, a GEMM that ends in the activation, a second GEMM, and the combine.
//
// A backend that uses this declares `multiply(Product, Device&)` in the namespace of its `Device`.
#pragma once

#include "moe_hal/gpu/product.h"
#include "moe_hal/gpu/rows.h"

namespace moe::gpu {

inline Tensor take_matrix(Scratch& scratch, DType dtype, int64_t rows, int64_t columns = 1) {
  return {scratch.take<char>(rows * columns * bytes_of(dtype)), dtype, {rows, columns, 1}, {columns, 1, 1}};
}

// A map keeps the local experts' share of the routes. But a token that was sent to this card has at least one here.
inline int64_t likely_local_routes(const FusedExpertsArgs& args) {
  const int64_t routes = args.ids.count(), experts = args.w13.experts();
  return greater(args.ids.size[0], routes * experts / greater(experts, args.expert_map.size[0]));
}

// `prepare(FusedPermuteArgs)` sorts the routes, and says whether it has copied their rows too. If it has not, the first
// GEMM reads each route's token in place.
template <class Device, class Prepare>
void run_experts(const FusedExpertsArgs& args, Scratch& scratch, Device& device, Prepare prepare) {
  const int64_t routes = args.ids.count(), top_k = args.ids.size[1];
  const Tensor order = take_matrix(scratch, DType::kInt32, routes);
  const Tensor offsets = take_matrix(scratch, DType::kInt32, args.w13.experts());
  const Tensor slots = take_matrix(scratch, DType::kInt32, args.ids.size[0], top_k);
  const Tensor rows = take_matrix(scratch, args.x.dtype, routes, args.x.size[1]);
  const Tensor hidden = take_matrix(scratch, args.x.dtype, routes, args.w2.columns());
  const SortRoutesArgs sort{args.ids, args.expert_map, order, offsets, slots, {}, {}, /*block_size=*/1};
  const bool copied = prepare(FusedPermuteArgs{sort, args.x, rows});
  if (scratch.falls_short()) return;

  Product up{copied ? rows : args.x, offsets, args.w13, args.b13, args.preactivation};
  Product down{hidden, offsets, args.w2, args.b2, rows};
  if (!copied) up.order = order;
  up.top_k = top_k;
  up.hidden = hidden;
  up.activation = args.activation;
  up.zero_tail = static_cast<bool>(args.preactivation);
  down.zero_tail = false;
  up.likely_tail = down.likely_tail = routes - likely_local_routes(args);
  multiply(up, device);
  multiply(down, device);
  combine_rows({rows, slots, args.weights, args.out}, scratch, device);
}

}  // namespace moe::gpu
