// The auxiliary loss. Threads share fixed runs of tokens, whose parts are added in order, so their number has no
// effect.

#include "simd/line.h"
#include "threads.h"

namespace moe::cpu {
namespace {

constexpr int64_t kRunTokens = 64;

Floats read_counts(const Tensor& counts, int64_t index, int lanes) {
  if (counts.dtype != DType::kInt16 && counts.dtype != DType::kInt32 && counts.dtype != DType::kInt64) {
    return Line{counts.as<char>(), counts.dtype, 1}.read(index, lanes);
  }
  Floats values = {};
  for (int lane = 0; lane < lanes; lane++) {
    const int64_t count = counts.dtype == DType::kInt16 ? counts.as<int16_t>()[index + lane] : counts.id(index + lane);
    values[lane] = static_cast<float>(count);
  }
  return values;
}

}  // namespace

MOE_EXPORT int64_t moe_aux_loss(const AuxLossArgs* args, const Launch* launch) {
  const int64_t tokens = args->probs.size[0], columns = args->probs.size[1], runs = ceil_div(tokens, kRunTokens);
  Scratch scratch(*launch);
  float* const counts = scratch.take<float>(round_up(columns, kLanes));
  double* const parts = scratch.take<double>(runs);
  if (scratch.falls_short()) return scratch.needed();

  for_vectors(columns,
              [&](int64_t index, int lanes) { store(counts + index, read_counts(args->counts, index, lanes)); });
  parallel_for(team_size(*launch, args->probs.count()), runs, [&](int64_t run, int) {
    const int64_t end = std::min((run + 1) * kRunTokens, tokens);
    double part = 0;
    for_vectors(columns, [&](int64_t index, int lanes) {
      Floats sums = {};
      for (int64_t t = run * kRunTokens; t < end; t++) sums += Line::row_of(args->probs, t).read(index, lanes);
      part += sum_lanes(sums * load<Floats>(counts + index));
    });
    parts[run] = part;
  });
  double total = 0;
  for (int64_t run = 0; run < runs; run++) total += parts[run];
  *args->out.as<float>() = static_cast<float>(total * args->factor);
  return kOk;
}

}  // namespace moe::cpu
