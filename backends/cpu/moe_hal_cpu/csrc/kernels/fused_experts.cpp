// The whole expert block, in two passes for each chunk of tokens, with no [N, H] buffer.
//
// The first pass reads each route's token straight from x, and applies the activation to the sums of the first GEMM.
// In the second, a thread owns a band of the output's columns and walks the experts in order, adding each route's
// weighted result to the band. So no two threads touch one sum, and a token's routes are always added in one order.

#include <cmath>

#include "gemm/integer/product.h"
#include "gemm/schedule.h"
#include "kernels/low_rank.h"
#include "kernels/sort.h"
#include "pages.h"
#include "simd/math.h"

namespace moe::cpu {
namespace {

// Tokens are taken in chunks whose hidden rows fit in this, and so would their fp32 outputs.
constexpr int64_t kChunkBytes = 64 << 20;
// A wider band packs the hidden rows less often; a narrower one keeps its sums in the cache.
constexpr int64_t kWidestBand = 512;

// The sorted routes of some tokens, and the hidden row of each.
struct Chunk {
  const FusedExpertsArgs& args;
  int32_t* order;
  Tensor hidden;
  // In training: where each expert's rows of the pre-activation start, less where they start in this chunk.
  int32_t* kept_shift;
  const LowRank &lora13, &lora2;

  int64_t token_of(int64_t row) const {
    return static_cast<uint32_t>(order[row]) / static_cast<uint32_t>(args.ids.size[1]);
  }
};

struct UpPass {
  const Chunk& chunk;
  const FusedExpertsArgs& args = chunk.args;

  Matrix matrix(const RowBlock& block) const { return Matrix::of_expert(args.w13, block.expert, false); }
  int64_t paired_offset() const {
    return args.activation.gated() && !args.activation.interleaved ? args.w2.columns() : 0;
  }
  int64_t columns() const { return args.w13.rows() - paired_offset(); }

  void pack_input(const RowBlock& block, Product& product) const {
    product.pack_rows([&](int row) { return Line::row_of(args.x, chunk.token_of(block.first_row + row)); });
  }

  void epilogue(const RowBlock& block, Range columns, Sums gates, Sums ups) const {
    complete(block, columns, gates);
    if (const int64_t offset = paired_offset()) complete(block, {columns.begin + offset, columns.end + offset}, ups);

    const VectorActivations activation(args.activation);
    const int64_t step = args.activation.interleaved ? 2 : 1, width = columns.size() / step;
    const int64_t up_distance = paired_offset() ? ups.data - gates.data : step - 1;
    for (int row = 0; row < block.rows; row++) {
      const Line gate = Line::of_floats(gates.row(row), step), up = Line::of_floats(gates.row(row) + up_distance, step);
      const Line hidden = Line::row_of(chunk.hidden, block.first_row + row).from(columns.begin / step);
      for (int64_t index = 0; index < width; index += kLanes) {
        const int count = lanes_for(width - index);
        hidden.write(index, count, activation(gate.read(index, count), up.read(index, count)));
      }
    }
  }

  // Adds the bias and the adapter's update, and keeps the result if backward will need it.
  void complete(const RowBlock& block, Range columns, Sums sums) const {
    add_bias(args.b13, block, columns, sums);
    chunk.lora13.add(block, columns, sums);
    for (int row = 0; args.preactivation && row < block.rows; row++) {
      const Line kept = Line::row_of(args.preactivation, chunk.kept_shift[block.expert] + block.first_row + row);
      write_sums(sums.row(row), columns.size(), kept.from(columns.begin));
    }
  }
};

struct DownPass {
  const Chunk& chunk;
  Range tokens, band;
  Sums totals;
  const FusedExpertsArgs& args = chunk.args;

  Matrix matrix(const RowBlock& block) const { return Matrix::of_expert(args.w2, block.expert, false); }
  int64_t paired_offset() const { return 0; }

  void pack_input(const RowBlock& block, Product& product) const {
    product.pack_rows([&](int row) { return Line::row_of(chunk.hidden, block.first_row + row); });
  }

  void epilogue(const RowBlock& block, Range columns, Sums sums, Sums) const {
    add_bias(args.b2, block, columns, sums);
    chunk.lora2.add(block, columns, sums);
    for (int row = 0; row < block.rows; row++) {
      const Floats weight = splat(args.weights.as<float>()[chunk.order[block.first_row + row]]);
      float* const total =
          totals.row(chunk.token_of(block.first_row + row) - tokens.begin) + columns.begin - band.begin;
      for (int64_t index = 0; index < columns.size(); index += kLanes) {
        store(total + index, fma(load<Floats>(sums.row(row) + index), weight, load<Floats>(total + index)));
      }
    }
  }

  // The rows of a block that belong to these tokens. They are together, since routes rise within an expert.
  RowBlock own_part(const RowBlock& block) const {
    const int32_t *first = chunk.order + block.first_row, *end = first + block.rows;
    first = std::lower_bound(first, end, tokens.begin * args.ids.size[1]);
    end = std::lower_bound(first, end, tokens.end * args.ids.size[1]);
    return {block.expert, static_cast<int32_t>(first - chunk.order), static_cast<int32_t>(end - first)};
  }

  void run(const RowBlocks& blocks, const Workspaces& spaces, int member) const {
    std::fill_n(totals.data, tokens.size() * totals.stride, 0.0f);
    Worker<DownPass> worker(*this, spaces, member);
    for (const RowBlock& block : blocks) {
      if (const RowBlock part = own_part(block); part.rows) worker.add(part, band);
    }
    worker.finish();
    for (int64_t token = tokens.begin; token < tokens.end; token++) {
      write_sums(totals.row(token - tokens.begin), band.size(), Line::row_of(args.out, token).from(band.begin));
    }
  }
};

// How the second pass divides its output. Every band packs the hidden rows again, and every part of the tokens decodes
// the weights again. So tokens are divided too where many threads would make the bands narrow.
struct Bands {
  int64_t tiles, token_parts, widest_tiles;

  Bands(const FusedExpertsArgs& args, int64_t tokens, int threads) : tiles(ceil_div(args.out.size[1], kTileColumns)) {
    // Rounding a row to integers costs about as much as reading and decoding one vector of columns.
    const bool rounds = integer_bits(args.x.dtype, Matrix::of_expert(args.w2, 0, false));
    const int64_t experts = args.expert_map ? args.expert_map.size[0] : args.w2.experts();
    const double rows = rounds ? 1.0 * tokens * args.ids.size[1] / experts : 0;
    token_parts = std::clamp<int64_t>(std::sqrt(threads * rows / (tiles * kTileVectors)), 1, threads);
    token_parts = std::max(token_parts, ceil_div(threads, tiles));
    const int64_t bands = token_parts * ceil_div(args.out.size[1], kWidestBand);
    widest_tiles = std::min(ceil_div(token_parts * tiles, round_up(bands, threads)), tiles);
  }

  int64_t totals_size(int64_t tokens) const {
    return ceil_div(tokens, token_parts) * (widest_tiles * kTileColumns + kLanes);
  }
};

void run_down_pass(const Chunk& chunk, Range tokens, const RowBlocks& blocks, const Bands& bands,
                   const Workspaces& spaces, const PerThread<float>& totals) {
  const int64_t columns = chunk.args.out.size[1], part_size = ceil_div(tokens.size(), bands.token_parts);
  // Every band packs all the hidden rows again, so bands narrow toward the end only where those are few.
  const bool few_rows = tokens.size() * chunk.args.ids.size[1] <= kTileRows * blocks.size();
  Claims claims(ceil_div(tokens.size(), part_size) * bands.tiles, spaces.threads, bands.widest_tiles,
                ceil_div(bands.widest_tiles, few_rows ? 2 : 1));
  on_team(spaces.threads, [&](int member) {
    for (Range claim; claims.next(claim);) {
      for_rows_of_claim(claim, bands.tiles, columns, [&](int64_t part, Range band) {
        const int64_t first = tokens.begin + part * part_size;
        const Sums sums{totals[member], round_up(band.size(), kLanes) + kLanes};
        DownPass{chunk, {first, std::min(first + part_size, tokens.end)}, band, sums}.run(blocks, spaces, member);
      });
    }
  });
}

// As few chunks as the memory bound allows, of nearly equal size.
int64_t chunk_tokens(const FusedExpertsArgs& args) {
  const int64_t tokens = args.x.size[0], hidden_bytes = args.ids.size[1] * args.w2.columns() * bytes_of(args.x.dtype);
  const int64_t most = std::max<int64_t>(kChunkBytes / std::max(hidden_bytes, 4 * args.x.size[1]), 1);
  return ceil_div(tokens, ceil_div(tokens, most));
}

int64_t run_experts(const FusedExpertsArgs* args, const Lora& first_lora, const Lora& second_lora,
                    const Launch* launch) {
  const DType dtype = args->x.dtype;
  const int64_t tokens = args->x.size[0], top_k = args->ids.size[1], experts = args->w2.experts();
  const int64_t columns = args->x.size[1], width = args->w2.columns(), depth = std::max(columns, width);
  const int64_t chunk_size = chunk_tokens(*args), routes = chunk_size * top_k;
  const int threads = team_size(*launch, 3.0 * tokens * top_k * columns * width);
  const Bands bands(*args, chunk_size, threads);

  Scratch scratch(*launch);
  int32_t* const ends = scratch.take<int32_t>(experts);
  int32_t* const kept_ends = scratch.take<int32_t>(experts);
  const Tensor hidden{scratch.take<char>(routes * width * bytes_of(dtype)), dtype, {routes, width, 1}, {width, 1, 1}};
  LowRank lora13(scratch, first_lora, routes), lora2(scratch, second_lora, routes);
  const Chunk chunk{*args, scratch.take<int32_t>(routes), hidden, scratch.take<int32_t>(experts), lora13, lora2};
  RowBlocks blocks(scratch, dtype, experts, routes, depth);
  const int64_t staged_bytes = std::max(staging_size(args->w13, false), staging_size(args->w2, false));
  const Workspaces spaces(scratch, threads, dtype, routes, depth, staged_bytes);
  const PerThread<float> totals(scratch, threads, bands.totals_size(chunk_size));
  if (scratch.falls_short()) return scratch.needed();

  prefer_huge_pages(launch->scratch, launch->scratch_bytes);
  prefer_huge_pages(args->out);
  const RouteSort sort{args->ids, args->expert_map, experts};
  if (args->preactivation) {
    if (!sort.count({0, tokens * top_k}, kept_ends)) return kBadIndex;
    prefer_huge_pages(args->preactivation);
    zero_rows_from(*launch, args->preactivation, sort.to_starts(kept_ends, 1));
  }

  for (int64_t first = 0; first < tokens; first += chunk_size) {
    const Range own{first, std::min(first + chunk_size, tokens)}, own_routes{own.begin * top_k, own.end * top_k};
    if (!sort.count(own_routes, ends)) return kBadIndex;
    sort.to_starts(ends, 1);
    sort.place(own_routes, ends, chunk.order, nullptr);
    for (int64_t e = 0; args->preactivation && e < experts; e++) {
      chunk.kept_shift[e] = kept_ends[e] - (e ? ends[e - 1] : 0);
      kept_ends[e] = chunk.kept_shift[e] + ends[e];
    }
    blocks.assign(ends, experts, depth);
    const UpPass up{chunk};
    lora13.prepare({args->x, chunk.order, top_k}, ends, threads);
    multiply_row_blocks(up, blocks, up.columns(), spaces);
    lora2.prepare({hidden, nullptr, top_k}, ends, threads);
    run_down_pass(chunk, own, blocks, bands, spaces, totals);
  }
  return kOk;
}

}  // namespace

MOE_EXPORT int64_t moe_fused_experts(const FusedExpertsArgs* args, const Launch* launch) {
  return run_experts(args, {}, {}, launch);
}

MOE_EXPORT int64_t moe_fused_lora_experts(const FusedLoraExpertsArgs* args, const Launch* launch) {
  return run_experts(&args->experts, args->lora13, args->lora2, launch);
}

}  // namespace moe::cpu
