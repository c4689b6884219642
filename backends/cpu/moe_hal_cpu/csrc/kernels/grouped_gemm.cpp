// The grouped GEMM and its weight gradient, as two problems for gemm/schedule.h.

#include "gemm/schedule.h"
#include "pages.h"

namespace moe::cpu {
namespace {

bool offsets_are_valid(const Tensor& offsets, int64_t rows) {
  const int32_t *first = offsets.as<int32_t>(), *end = first + offsets.size[0];
  return first[0] >= 0 && std::is_sorted(first, end) && end[-1] <= rows;
}

struct Forward {
  const GroupedGemmArgs& args;

  Matrix matrix(const RowBlock& block) const { return Matrix::of_expert(args.weight, block.expert, args.untransposed); }
  int64_t paired_offset() const { return 0; }

  void pack_input(const RowBlock& block, Product& product) const {
    product.pack_rows([&](int row) { return Line::row_of(args.rows, block.first_row + row); });
  }

  void epilogue(const RowBlock& block, Range columns, Sums sums, Sums) const {
    add_bias(args.bias, block, columns, sums);
    for (int row = 0; row < block.rows; row++) {
      write_sums(sums.row(row), columns.size(), Line::row_of(args.out, block.first_row + row).from(columns.begin));
    }
  }
};

// The depth is an expert's run of routes, and a block is some rows of its gradient.
struct WeightGrad {
  const GroupedWeightGradArgs& args;

  Range run(int64_t expert) const {
    const int32_t* ends = args.offsets.as<int32_t>();
    return {expert ? ends[expert - 1] : 0, ends[expert]};
  }

  Line out_row(int64_t expert, int64_t row) const {
    const Tensor& out = args.out;
    return Line{out.as<char>(), out.dtype, 1}.from((expert * out.size[1] + row) * out.size[2]);
  }

  Matrix matrix(const RowBlock& block) const {
    return Matrix::of_rows(args.rows, run(block.expert).begin, run(block.expert).size());
  }
  int64_t paired_offset() const { return 0; }

  void pack_input(const RowBlock& block, Product& product) const {
    const Matrix grad = Matrix::of_rows(args.grad, run(block.expert).begin, run(block.expert).size());
    product.pack_columns({grad, {block.first_row, block.first_row + block.rows}});
  }

  void epilogue(const RowBlock& block, Range columns, Sums sums, Sums) const {
    for (int row = 0; row < block.rows; row++) {
      write_sums(sums.row(row), columns.size(), out_row(block.expert, block.first_row + row).from(columns.begin));
    }
  }
};

}  // namespace

MOE_EXPORT int64_t moe_grouped_gemm(const GroupedGemmArgs* args, const Launch* launch) {
  const int64_t rows = args->rows.size[0], depth = args->rows.size[1], columns = args->out.size[1];
  const int64_t experts = args->offsets.size[0];
  const int threads = team_size(*launch, 1.0 * rows * depth * columns);
  Scratch scratch(*launch);
  RowBlocks blocks(scratch, args->rows.dtype, experts, rows, depth);
  const Workspaces spaces(scratch, threads, args->rows.dtype, rows, depth,
                          staging_size(args->weight, args->untransposed));
  if (scratch.falls_short()) return scratch.needed();
  if (!offsets_are_valid(args->offsets, rows)) return kBadIndex;

  prefer_huge_pages(args->out);
  blocks.assign(args->offsets.as<int32_t>(), experts, depth);
  multiply_row_blocks(Forward{*args}, blocks, columns, spaces);
  zero_rows_from(*launch, args->out, args->offsets.as<int32_t>()[experts - 1]);
  return kOk;
}

MOE_EXPORT int64_t moe_grouped_weight_grad(const GroupedWeightGradArgs* args, const Launch* launch) {
  const int64_t experts = args->out.size[0], rows = args->out.size[1], columns = args->out.size[2];
  // One expert may have every route, and the scratch size must not depend on the offsets.
  const int64_t depth = args->rows.size[0];
  const int threads = team_size(*launch, 1.0 * (args->rows.size[0] + experts) * rows * columns);
  Scratch scratch(*launch);
  RowBlocks blocks(scratch, args->rows.dtype, experts, experts * rows, depth);
  const Workspaces spaces(scratch, threads, args->rows.dtype, rows, depth, 0);
  if (scratch.falls_short()) return scratch.needed();
  if (!offsets_are_valid(args->offsets, depth)) return kBadIndex;

  prefer_huge_pages(args->out);
  const WeightGrad problem{*args};
  for (int64_t e = 0; e < experts; e++) {
    if (const int64_t routes = problem.run(e).size()) blocks.add(e, {0, rows}, routes);
  }
  multiply_row_blocks(problem, blocks, columns, spaces);
  parallel_for(threads, experts, [&](int64_t e, int) {
    if (!problem.run(e).size()) std::memset(problem.out_row(e, 0).data, 0, rows * columns * bytes_of(args->out.dtype));
  });
  return kOk;
}

}  // namespace moe::cpu
