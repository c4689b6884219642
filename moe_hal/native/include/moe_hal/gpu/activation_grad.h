// The step between the GEMMs of the experts' backward, in one pass. A team of threads takes a row.
#pragma once

#include "moe_hal/activations.h"
#include "moe_hal/gpu/block.h"
#include "moe_hal/gpu/packed.h"

namespace moe::gpu {

template <class Math>
class ActivationGrad {
 public:
  struct Shared {
    float partial[kThreads];
  };

  explicit ActivationGrad(const FusedActivationGradArgs& args)
      : preactivation_(args.preactivation),
        grad_hidden_(args.grad_hidden),
        grad_preactivation_(args.grad_preactivation),
        weighted_hidden_(args.weighted_hidden),
        weights_(args.weights.as<float>()),
        grad_weights_(args.grad_weights.as<float>()),
        activation_(args.activation),
        teams_(ceil_div(grad_hidden_.size[1], kRun)),
        gated_(args.activation.gated()),
        interleaved_(gated_ && args.activation.interleaved) {}

  int64_t blocks() const { return ceil_div(grad_hidden_.size[0], teams_.count()); }

  template <class Block>
  MOE_DEVICE void operator()(const Block& block, Shared& shared) const {
    const int64_t row = block.index() * teams_.count() + teams_.team(block.thread());
    const int64_t width = row < grad_hidden_.size[0] ? grad_hidden_.size[1] : 0;
    const int lane = teams_.lane(block.thread());
    float dot = 0;
    for (int64_t column = lane * kRun; column < width; column += teams_.size() * kRun)
      dot += differentiate(row, column);
    dot = teams_.sum(block, shared.partial, dot);
    if (width && lane == 0) grad_weights_[row] = dot;
  }

 private:
  static constexpr int kRun = 4;

  // Two runs of the pre-activation hold a run of units: its gates and then its ups, or both by turns.
  MOE_DEVICE float differentiate(int64_t row, int64_t column) const {
    const int64_t width = grad_hidden_.size[1], left = width - column;
    const int64_t first = interleaved_ ? 2 * column : column, second = first + (interleaved_ ? kRun : width);
    float inputs[2 * kRun], grads[kRun], weighted[kRun], slopes[2 * kRun], dot = 0;
    load_floats<kRun>(preactivation_, row, first, inputs);
    load_floats<kRun>(preactivation_, row, second, inputs + kRun);
    load_floats<kRun>(grad_hidden_, row, column, grads);
    const float weight = weights_[row];
    MOE_UNROLL
    for (int i = 0; i < kRun; i++) {
      const float gate = interleaved_ ? inputs[2 * i] : inputs[i];
      const auto unit = activation_.with_slopes(gate, interleaved_ ? inputs[2 * i + 1] : inputs[kRun + i]);
      if (i < left) dot += unit.hidden * grads[i];
      weighted[i] = unit.hidden * weight;
      slopes[i] = grads[i] * weight * unit.by_gate;
      slopes[kRun + i] = grads[i] * weight * unit.by_up;
    }
    float outputs[2 * kRun];
    MOE_UNROLL
    for (int i = 0; i < 2 * kRun; i++) {
      outputs[i] = interleaved_ ? slopes[i % 2 * kRun + i / 2] : slopes[i];
    }
    const int64_t projected = grad_preactivation_.size[1];
    store_floats<kRun>(weighted_hidden_, row * width + column, weighted, left);
    store_floats<kRun>(grad_preactivation_, row * projected + first, outputs, interleaved_ ? 2 * left : left);
    if (gated_) store_floats<kRun>(grad_preactivation_, row * projected + second, outputs + kRun, projected - second);
    return dot;
  }

  Tensor preactivation_, grad_hidden_, grad_preactivation_, weighted_hidden_;
  const float* weights_;
  float* grad_weights_;
  Activations<Math> activation_;
  Teams teams_;
  bool gated_, interleaved_;
};

template <class Device>
void fused_activation_grad(const FusedActivationGradArgs& args, Scratch&, Device& device) {
  const ActivationGrad<typename Device::Math> kernel(args);
  device.run(kernel.blocks(), kernel);
}

}  // namespace moe::gpu
