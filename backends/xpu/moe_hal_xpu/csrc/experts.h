// The experts' whole block: prepare, a GEMM that ends in the activation, a second GEMM, and combine.
//
// A small batch takes four launches in any weight format. A large one is only sorted, and its first GEMM reads each
// route's token in place.
#pragma once

#include "gemm/product.h"
#include "prepare.h"

namespace moe::xpu {

inline Tensor take_matrix(Scratch& scratch, DType dtype, int64_t rows, int64_t columns = 1) {
  return {scratch.take<char>(rows * columns * bytes_of(dtype)), dtype, {rows, columns, 1}, {columns, 1, 1}};
}

inline void fused_experts(const FusedExpertsArgs& args, Scratch& scratch, Device& device) {
  const int64_t routes = args.ids.count(), top_k = args.ids.size[1], width = args.x.size[1];
  const Tensor order = take_matrix(scratch, DType::kInt32, routes);
  const Tensor offsets = take_matrix(scratch, DType::kInt32, args.w13.experts());
  const Tensor slots = take_matrix(scratch, DType::kInt32, args.ids.size[0], top_k);
  const Tensor rows = take_matrix(scratch, args.x.dtype, routes, width);
  const Tensor hidden = take_matrix(scratch, args.x.dtype, routes, args.w2.columns());

  const SortRoutesArgs sort{args.ids, args.expert_map, order, offsets, slots, {}, {}, /*block_size=*/1};
  const bool copies_rows = prepares_in_one_launch(args.ids);
  copies_rows ? prepare({sort, args.x, rows}, scratch, device) : sort_routes(sort, scratch, device);
  if (scratch.falls_short()) return;

  const Groups groups(offsets, routes);
  const RowSources sources = copies_rows ? RowSources{} : RowSources{order.as<int32_t>(), Divisor(top_k)};
  const Epilogue activate(args.w13.rows(), args.b13, args.preactivation, hidden, args.activation);
  const bool fills_tail = static_cast<bool>(args.preactivation);
  multiply({copies_rows ? rows : args.x, sources, groups, args.w13, /*along_depth=*/true, activate, fills_tail},
           device);
  const Epilogue store(width, args.b2, rows);
  multiply({hidden, {}, groups, args.w2, /*along_depth=*/true, store, /*fills_tail=*/false}, device);
  combine_rows({rows, slots, args.weights, args.out}, scratch, device);
}

}  // namespace moe::xpu
