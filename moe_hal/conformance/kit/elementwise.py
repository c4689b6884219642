"""Runs a GEMM or the experts on the backend, and holds each element of the result to its own estimate.

Inputs are [E, n, in]: n rows for each expert. `quantize_activations` is passed on, and its rounding joins the estimate.
"""

import torch
from torch import Tensor

from moe_hal import Activation, fused_experts, grouped_gemm
from moe_hal.conformance.kit import estimates, kernel_calls
from moe_hal.conformance.kit.estimates import Estimate, exact
from moe_hal.conformance.kit.inputs import offsets_of
from moe_hal.conformance.kit.kernel_calls import AnyWeight
from moe_hal.conformance.kit.subject import Subject


def run_gemm(
    subject: Subject,
    rows: Tensor,
    weight: AnyWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    quantize_activations: bool = False,
) -> Tensor:
    experts, count, _ = rows.shape
    arguments = {"rows": rows.flatten(0, 1), "weight": weight, "offsets": offsets_of([count] * experts), "bias": bias}
    result: Tensor = subject.run(
        grouped_gemm, **arguments, out_dtype=out_dtype, quantize_activations=quantize_activations
    )
    return result.view(experts, count, -1)


def check_gemm(
    subject: Subject,
    rows: Tensor,
    weight: AnyWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    quantize_activations: bool = False,
) -> None:
    result = run_gemm(subject, rows, weight, bias, out_dtype=out_dtype, quantize_activations=quantize_activations)
    check_sums(result, rows, weight, bias, quantize_activations=quantize_activations)


def check_sums(
    result: Tensor, rows: Tensor, weight: AnyWeight, bias: Tensor | None = None, *, quantize_activations: bool = False
) -> None:
    product(exact(rows), weight, rows.dtype, bias, quantize_activations).check(result.flatten(0, 1))


def product(
    rows: Estimate, weight: AnyWeight, dtype: torch.dtype, bias: Tensor | None, quantize_activations: bool
) -> Estimate:
    """One forward GEMM's sums."""
    if quantize_activations and not isinstance(weight, Tensor):
        rows = estimates.in_8_bits(rows, weight.activation_codes)
    return estimates.linear(rows, estimates.decoded(weight, dtype), dtype, bias)


def hidden_rows(
    x: Tensor, w13: AnyWeight, b13: Tensor | None, activation: Activation, quantize_activations: bool = False
) -> tuple[Estimate, Estimate]:
    """The pre-activation before it is rounded, and the second GEMM's input."""
    preactivation = product(exact(x), w13, x.dtype, b13, quantize_activations)
    flat = Estimate(*(part.flatten(0, 1) for part in estimates.rounded(preactivation, x.dtype)))
    hidden = estimates.rounded(estimates.activated(flat, activation), x.dtype)
    return preactivation, Estimate(*(part.unflatten(0, x.shape[:2]) for part in hidden))


def check_experts(
    subject: Subject,
    x: Tensor,
    w13: AnyWeight,
    w2: AnyWeight,
    weights: Tensor,
    activation: Activation,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    keeps: bool,
    quantize_activations: bool = False,
) -> None:
    """The tokens x[e] take all their routes to expert e. `keeps` asks for the pre-activation, as training does."""
    (experts, count, _), top_k = x.shape, weights.shape[1]
    ids = torch.arange(experts, dtype=torch.int32).repeat_interleave(count * top_k).view(-1, top_k)
    arguments = {"x": x.flatten(0, 1), "w13": w13, "w2": w2, "weights": weights, "ids": ids, "b13": b13, "b2": b2}
    options = {"activation": activation, "quantize_activations": quantize_activations}
    preactivation, hidden = hidden_rows(x, w13, b13, activation, quantize_activations)
    if keeps:
        result = subject.run(kernel_calls.fused_experts, **arguments, **options)
        kept = Estimate(*(part.repeat_interleave(top_k, 1) for part in preactivation))
        kept.check(result["preactivation"], "result.preactivation")
    else:
        result = {"out": subject.run(fused_experts, **arguments, **options)}
    rows = estimates.rounded(product(hidden, w2, x.dtype, b2, quantize_activations), x.dtype)
    routed = Estimate(*(part.flatten(0, 1)[:, None].expand(-1, top_k, -1) for part in rows))
    estimates.sum_of_products(exact(weights[:, None]), routed).check(result["out"], "result.out")
