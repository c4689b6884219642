// The grouped GEMM and its weight gradient, as two problems for gemm/schedule.h.

#include "gemm/schedule.h"
#include "pages.h"

namespace moe::cpu {
namespace {

// The longest run of rows, or -1 if the offsets fall or overrun.
int64_t longest_run(const Tensor& offsets, int64_t rows) {
  int64_t start = 0, longest = 0;
  for (int64_t e = 0; e < offsets.size[0]; e++) {
    const int64_t end = offsets.as<int32_t>()[e];
    if (end < start || end > rows) return -1;
    longest = std::max(longest, end - start);
    start = end;
  }
  return longest;
}

struct Forward {
  const GroupedGemmArgs& args;

  Matrix matrix(const Piece& piece) const { return Matrix::of_expert(args.weight, piece.expert, args.untransposed); }
  int64_t twin_offset() const { return 0; }

  void stage(const Piece& piece, Product& product) const {
    product.stage_rows([&](int row) { return Line::row_of(args.rows, piece.first_row + row); });
  }

  void finish(const Piece& piece, Range columns, Sums sums, Sums) const {
    add_bias(args.bias, piece, columns, sums);
    for (int row = 0; row < piece.rows; row++) {
      write_sums(sums.row(row), columns.size(), Line::row_of(args.out, piece.first_row + row).from(columns.begin));
    }
  }
};

// The depth is an expert's run of routes, and a piece is some rows of its gradient.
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

  Matrix matrix(const Piece& piece) const {
    return Matrix::of_rows(args.rows, run(piece.expert).begin, run(piece.expert).size());
  }
  int64_t twin_offset() const { return 0; }

  void stage(const Piece& piece, Product& product) const {
    const Matrix grad = Matrix::of_rows(args.grad, run(piece.expert).begin, run(piece.expert).size());
    product.stage_columns({grad, {piece.first_row, piece.first_row + piece.rows}});
  }

  void finish(const Piece& piece, Range columns, Sums sums, Sums) const {
    for (int row = 0; row < piece.rows; row++) {
      write_sums(sums.row(row), columns.size(), out_row(piece.expert, piece.first_row + row).from(columns.begin));
    }
  }
};

}  // namespace

MOE_EXPORT int64_t moe_grouped_gemm(const GroupedGemmArgs* args, const Launch* launch) {
  const int64_t rows = args->rows.size[0], depth = args->rows.size[1], columns = args->out.size[1];
  const int64_t experts = args->offsets.size[0], longest = longest_run(args->offsets, rows);
  if (longest < 0) return kBadIndex;

  const int64_t limit = piece_limit(args->rows.dtype, depth);
  const int threads = team_size(*launch, 1.0 * rows * depth * columns);
  Scratch scratch(*launch);
  Pieces pieces(scratch, experts, rows, limit);
  const Workspaces spaces(scratch, threads, args->rows.dtype, std::min(longest, limit), depth);
  if (scratch.falls_short()) return scratch.needed();

  prefer_huge_pages(args->out);
  pieces.assign(args->offsets.as<int32_t>(), experts);
  multiply_pieces(Forward{*args}, pieces, columns, spaces);
  zero_rows_from(*launch, args->out, args->offsets.as<int32_t>()[experts - 1]);
  return kOk;
}

MOE_EXPORT int64_t moe_grouped_weight_grad(const GroupedWeightGradArgs* args, const Launch* launch) {
  const int64_t experts = args->out.size[0], rows = args->out.size[1], columns = args->out.size[2];
  const int64_t longest = longest_run(args->offsets, args->rows.size[0]);
  if (longest < 0) return kBadIndex;

  const int64_t limit = piece_limit(args->rows.dtype, std::max<int64_t>(longest, 1));
  const int threads = team_size(*launch, 1.0 * (args->rows.size[0] + experts) * rows * columns);
  Scratch scratch(*launch);
  Pieces pieces(scratch, experts, experts * rows, limit);
  const Workspaces spaces(scratch, threads, args->rows.dtype, std::min(rows, limit), longest);
  if (scratch.falls_short()) return scratch.needed();

  prefer_huge_pages(args->out);
  const WeightGrad problem{*args};
  for (int64_t e = 0; e < experts; e++) {
    if (problem.run(e).size()) pieces.add(e, {0, rows});
  }
  multiply_pieces(problem, pieces, columns, spaces);
  parallel_for(threads, experts, [&](int64_t e, int) {
    if (!problem.run(e).size()) std::memset(problem.out_row(e, 0).data, 0, rows * columns * bytes_of(args->out.dtype));
  });
  return kOk;
}

}  // namespace moe::cpu
