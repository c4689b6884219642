"""Shortcuts that hold for ordinary numbers."""

import dataclasses

import torch

from moe_hal.backend import Weight
from moe_hal.options import ACTIVATIONS, Activation
from moe_hal.reference import formulas
from wrong_backends.registry import BEYOND_ROUNDING, RIGHT, wrong

NOT_FINITE = f"(?s){BEYOND_ROUNDING}.*got (nan|-?inf)"
EVERY_ACTIVATION = (*ACTIVATIONS, "gpt_oss_alpha_beta")


def without_subnormals(values):
    return values.masked_fill(values.abs() < torch.finfo(values.dtype).tiny, 0)


def with_weight(kernel, name, change, **options):
    """Registers a `grouped_gemm`, or a `fused_experts`, that changes the (second) weight."""

    def gemm(rows, weight, *rest):
        RIGHT.grouped_gemm(rows, change(weight), *rest)

    def experts(x, experts, *rest):
        RIGHT.fused_experts(x, experts._replace(w2=change(experts.w2)), *rest)

    function = gemm if kernel == "grouped_gemm" else experts
    function.__name__ = name
    wrong(kernel, message=BEYOND_ROUNDING, **options)(function)


def on_scale(change):
    return lambda weight: weight._replace(scale=change(weight.scale))


for name, change, cases in [
    ("int4_scale_made_positive", on_scale(torch.abs), "int4"),
    ("subnormal_fp32_scale_flushed", on_scale(without_subnormals), "fp8 and float32"),
    ("subnormal_fp16_scale_flushed", on_scale(without_subnormals), "int4 and float16 and not bfloat16"),
    ("mxfp4_exponent_0_raised", on_scale(lambda scale: scale.clamp(min=1)), "mxfp4"),
    ("mxfp4_exponent_254_lowered", on_scale(lambda scale: scale.clamp(max=253)), "mxfp4"),
    ("zero_point_in_a_nibble", lambda weight: weight._replace(zeros=weight.zeros & 15), "int4_zeros"),
]:
    with_weight("grouped_gemm", name, change, caught_by=f"test_hostile_gemm[ and {cases}")

for name, change, cases in [
    ("mxfp4_exponents_in_five_bits", on_scale(lambda scale: scale.clamp(113, 142)), "mxfp4"),
    ("fused_zero_point_in_a_nibble", lambda weight: weight._replace(zeros=weight.zeros & 15), "int4_zeros"),
]:
    with_weight("fused_experts", name, change, caught_by=f"test_hostile_experts[ and {cases}")


@wrong("grouped_gemm", caught_by="test_hostile_sums_fit_only_once_scaled", message=NOT_FINITE)
def scale_applied_to_the_sum(rows, weight, offsets, bias, untransposed, out):
    RIGHT.grouped_gemm(rows, weight._replace(scale=torch.ones_like(weight.scale)), offsets, bias, untransposed, out)
    out *= weight.scale[0, :, 0]


@wrong("grouped_gemm", caught_by="test_hostile_gemm[ and dense and float32", message=BEYOND_ROUNDING)
def subnormal_fp32_rows_flushed(rows, *rest):
    RIGHT.grouped_gemm(without_subnormals(rows), *rest)


@wrong("grouped_gemm", caught_by="test_hostile_gemm[ and dense", message=BEYOND_ROUNDING)
def rows_in_fixed_point(rows, weight, *rest):
    """Thirty bits below each row's peak, which only an outlier exhausts."""
    step = (rows.double().abs().amax(1, keepdim=True) * 2**-30).clamp(min=1e-300)
    RIGHT.grouped_gemm((rows / step).round() * step, Weight("dense", weight.data), *rest)


@wrong("grouped_gemm", caught_by="test_hostile_gemm[ and dense", message=f"(?s){BEYOND_ROUNDING}.*got 0,")
def row_of_zeros_gets_no_bias(rows, weight, offsets, bias, untransposed, out):
    RIGHT.grouped_gemm(rows, weight, offsets, bias, untransposed, out)
    out[(rows == 0).all(1)] = 0


@wrong("fused_experts", caught_by="test_hostile_routing_weights_get_gradients", message="result.grad_weights has a")
def preactivation_left_zero_for_a_zero_weight(x, experts, weights, ids, expert_map, out, preactivation):
    RIGHT.fused_experts(x, experts, weights, ids, expert_map, out, preactivation)
    preactivation[weights.flatten()[ids.flatten().argsort(stable=True)] == 0] = 0


@wrong("fused_experts", caught_by="test_hostile_experts[", message=f"result.preactivation {BEYOND_ROUNDING}")
def zero_weight_taken_for_a_dropped_route(x, experts, weights, ids, *rest):
    RIGHT.fused_experts(x, experts, weights, ids.masked_fill(weights == 0, -1), *rest)


@wrong("fused_experts", caught_by="test_hostile_experts[", message=f"result.out {BEYOND_ROUNDING}")
def routing_weights_taken_for_probabilities(x, experts, weights, *rest):
    RIGHT.fused_experts(x, experts, weights.clamp(max=1), *rest)


@wrong("fused_experts", caught_by="test_hostile_activation[ and silu", message=f"result.out {BEYOND_ROUNDING}")
def limit_where_there_is_none(x, experts, *rest):
    activation = dataclasses.replace(experts.activation, clamp=experts.activation.clamp or 1e4)
    RIGHT.fused_experts(x, experts._replace(activation=activation), *rest)


def with_settings(name, caught_by, change):
    """Registers a `fused_experts` and a `fused_activation_grad` that claim every activation, and change it."""

    def experts(x, experts, *rest):
        RIGHT.fused_experts(x, experts._replace(activation=change(experts.activation)), *rest)

    def activation_grad(preactivation, grad, weights, activation, *rest):
        RIGHT.fused_activation_grad(preactivation, grad, weights, change(activation), *rest)

    for kernel, function in (("fused_experts", experts), ("fused_activation_grad", activation_grad)):
        function.__name__ = f"{name}_in_{function.__name__}"
        wrong(kernel, caught_by=caught_by, message=BEYOND_ROUNDING, activations=EVERY_ACTIVATION)(function)


for name, cases, change in [
    ("relu_taken_for_relu2", "relu and not relu2", lambda _: Activation("relu2")),
    ("gelu_taken_for_silu", "gelu_ungated", lambda _: Activation("silu_ungated")),
    ("alpha_made_positive", "negative_alpha", lambda given: dataclasses.replace(given, alpha=abs(given.alpha))),
    ("zero_beta_taken_for_one", "zero_alpha", lambda given: dataclasses.replace(given, beta=given.beta or 1)),
    ("huge_clamp_taken_for_none", "huge_clamp", lambda given: dataclasses.replace(given, clamp=None)),
]:
    with_settings(name, f"test_hostile_activation and {cases}", change)


@wrong("combine_rows", caught_by="test_hostile_zero_weight", message="got 0, expected nan")
def zero_weight_skipped(rows, slots, weights, out):
    RIGHT.combine_rows(rows, slots.masked_fill(weights == 0, -1), weights, out)


@wrong("gather_rows", caught_by="test_hostile_rows", message="got 0, expected -0")
def copy_added_to_zeros(x, routes, top_k, out):
    RIGHT.gather_rows(x + 0.0, routes, top_k, out)


@wrong("fused_activation_grad", caught_by="test_hostile_activation_grad", message="(?s)grad_weights.*got nan")
def weight_divided_out_again(preactivation, grad, weights, activation, grad_preactivation, weighted, grad_weights):
    RIGHT.fused_activation_grad(preactivation, grad, weights, activation, grad_preactivation, weighted, grad_weights)
    grad_weights.mul_(weights.sign()).div_(weights.sign())


@wrong("fused_activation_grad", caught_by="test_hostile_activation_grad and clamped", message="(?s)grad_pre.*got 0,")
def no_gradient_right_on_the_clamp(preactivation, grad, weights, activation, grad_preactivation, *rest):
    RIGHT.fused_activation_grad(preactivation, grad, weights, activation, grad_preactivation, *rest)
    grad_preactivation[preactivation == activation.clamp] = 0


@wrong("fused_activation_grad", caught_by="test_hostile_activation_grad and gelu_tanh", message=NOT_FINITE)
def cubic_overflows(preactivation, grad, weights, activation, grad_preactivation, *rest):
    RIGHT.fused_activation_grad(preactivation, grad, weights, activation, grad_preactivation, *rest)
    grad_preactivation += 0 * preactivation.float() ** 3


@wrong("fused_activation_grad", caught_by="test_hostile_activation_grad and silu", message=BEYOND_ROUNDING)
def tail_cut_off(preactivation, grad, weights, activation, grad_preactivation, weighted, grad_weights):
    RIGHT.fused_activation_grad(preactivation, grad, weights, activation, grad_preactivation, weighted, grad_weights)
    weighted[preactivation[:, : grad.shape[1]] < -20] = 0


def with_scores(scores, logits, options, weights, ids):
    RIGHT.fused_route(logits, options, weights, ids)
    picked = formulas.pick(scores, ids)
    weights.copy_(picked / (picked.sum(1, keepdim=True) + 1e-20 if options.renormalize else 1) * options.scale)


@wrong("fused_route", caught_by="test_hostile_logits and softmax", message=NOT_FINITE)
def softmax_without_its_maximum(logits, *rest):
    powers = logits.float().exp()
    with_scores(powers / powers.sum(1, keepdim=True), logits, *rest)


@wrong("fused_route", caught_by="test_hostile_logits and softmax", message=NOT_FINITE)
def maximum_starts_at_a_large_negative_number(logits, *rest):
    powers = (logits.float() - logits.amax(1, keepdim=True).float().clamp(min=-1e30)).exp()
    with_scores(powers / powers.sum(1, keepdim=True), logits, *rest)


@wrong("fused_route", caught_by="test_hostile_logits and sqrtsoftplus", message=f"result.weights {BEYOND_ROUNDING}")
def softplus_underflows_before_its_root(logits, *rest):
    with_scores(torch.nn.functional.softplus(logits.float()).sqrt(), logits, *rest)


@wrong("fused_route", caught_by="test_hostile_logits and sigmoid", message=f"result.weights {BEYOND_ROUNDING}")
def renormalized_with_another_epsilon(logits, options, weights, ids):
    RIGHT.fused_route(logits, options._replace(renormalize=False, scale=1.0), weights, ids)
    weights.div_(weights.sum(1, keepdim=True) + 1e-12 if options.renormalize else 1).mul_(options.scale)
