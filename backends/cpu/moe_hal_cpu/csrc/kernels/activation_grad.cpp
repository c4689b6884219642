// The step between the GEMMs of the experts' backward, in one pass over each row. Threads share the rows.

#include "pages.h"
#include "simd/line.h"
#include "simd/math.h"

namespace moe::cpu {
namespace {

constexpr int kOperationsPerUnit = 16;

struct GateAndUp {
  Line gate, up;

  GateAndUp(Line row, const Activation& activation, int64_t width)
      : gate(activation.interleaved ? row.from(0, 2) : row),
        up(activation.interleaved ? row.from(1, 2) : row.from(activation.gated() ? width : 0)) {}
};

void differentiate_row(const FusedActivationGradArgs& args, int64_t row) {
  const int64_t width = args.grad_hidden.size[1];
  const VectorActivations activation(args.activation);
  const GateAndUp inputs(Line::row_of(args.preactivation, row), args.activation, width);
  const GateAndUp grads(Line::row_of(args.grad_preactivation, row), args.activation, width);
  const Line grad_hidden = Line::row_of(args.grad_hidden, row), weighted = Line::row_of(args.weighted_hidden, row);
  const float weight = args.weights.as<float>()[row];

  Floats dot = {};
  for (int64_t index = 0; index < width; index += kLanes) {
    const int count = lanes_for(width - index);
    const auto unit = activation.with_slopes(inputs.gate.read(index, count), inputs.up.read(index, count));
    const Floats grad = grad_hidden.read(index, count);
    dot = fma(unit.hidden, grad, dot);
    weighted.write(index, count, unit.hidden * weight);
    grads.gate.write(index, count, grad * weight * unit.by_gate);
    if (args.activation.gated()) grads.up.write(index, count, grad * weight * unit.by_up);
  }
  args.grad_weights.as<float>()[row] = sum_lanes(dot);
}

}  // namespace

MOE_EXPORT int64_t moe_fused_activation_grad(const FusedActivationGradArgs* args, const Launch* launch) {
  prefer_huge_pages(args->grad_preactivation);
  prefer_huge_pages(args->weighted_hidden);
  const int threads = team_size(*launch, 1.0 * kOperationsPerUnit * args->grad_hidden.count());
  parallel_for(threads, args->grad_hidden.size[0], [&](int64_t row, int) { differentiate_row(*args, row); });
  return kOk;
}

}  // namespace moe::cpu
