"""Float64 results that carry, for each element, the most error that right arithmetic can have made so far.

Across a type's whole range a norm sees only the largest element, so the hostile cases follow each element's error
through every step of the kernel's definition instead. Where a step may overflow, the error is infinite: no claim.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.conformance.kit import bounds
from moe_hal.conformance.kit.hostile import largest, smallest
from moe_hal.conformance.kit.kernel_calls import AnyWeight
from moe_hal.options import Activation
from moe_hal.reference import formulas
from moe_hal.reference.rounding import group_peaks

FP32 = torch.float32
_LEAST_NORMAL = torch.finfo(FP32).tiny


class Estimate(NamedTuple):
    value: Tensor
    error: Tensor

    @property
    def reach(self) -> Tensor:
        """The largest magnitude that a backend may hold."""
        return self.value.abs() + self.error

    def check(self, got: Tensor, name: str = "result") -> None:
        """`got` is this, rounded to its own type."""
        value, error = rounded(self, got.dtype)
        bounds.assert_estimated(got, value.reshape(got.shape), error.reshape(got.shape), name)


def exact(values: Tensor) -> Estimate:
    return Estimate(values.double(), torch.zeros(values.shape, dtype=torch.float64))


def rounded(estimate: Estimate, dtype: torch.dtype) -> Estimate:
    reach, step = estimate.reach, torch.finfo(dtype).eps / 2
    error = estimate.error + step * reach + reach.clamp(max=bounds.underflow(dtype))
    return _unless_overflowing(estimate.value, error, reach, largest(dtype) * (1 + step / 4))


def gemm_operand(estimate: Estimate, dtype: torch.dtype) -> Estimate:
    """Matrix instructions for bf16 read a subnormal operand as zero. No other input of any kernel may be flushed."""
    flushable = (estimate.value.abs() < _LEAST_NORMAL) & (dtype == torch.bfloat16)
    return Estimate(estimate.value, estimate.error + torch.where(flushable, estimate.value.abs(), 0))


def in_8_bits(rows: Estimate, code_type: torch.dtype) -> Estimate:
    """Rows that a kernel has rounded to the nearest codes, as `quantize_activations` allows.

    An int8 scale is the group's peak over 127, and may itself be rounded to 16 bits. An e4m3 one may be raised to a
    power of two, which only coarsens the subnormal codes. A smaller group has a smaller peak.
    """
    reach = rows.reach
    if code_type == torch.int8:
        top, moved = 127, group_peaks(reach) / 127 / 2 * (1 + 2**-6)
    else:
        top, moved = 448, (group_peaks(reach) / 448 * 2**-9).maximum(reach / 16)
    # The scale may be subnormal. And 0 is a code, so nothing moves by more than its own size.
    return Estimate(rows.value, rows.error + (moved + top * smallest(FP32)).minimum(reach))


def decoded(weight: AnyWeight, dtype: torch.dtype) -> Estimate:
    """A weight as rows of `dtype` meet it. A kernel may round a scale, and its product with a code, to that type."""
    if isinstance(weight, Tensor):
        return exact(weight)
    values = weight.dequantize(torch.float64)
    return Estimate(values, torch.finfo(dtype).eps * values.abs() + values.abs().clamp(max=smallest(dtype) / 2))


def sum_of_products(left: Estimate, right: Estimate, bias: Tensor | None = None) -> Estimate:
    """left @ right + bias, summed in fp32 in any order."""
    added = torch.zeros((), dtype=torch.float64) if bias is None else bias.double()
    magnitude = left.reach @ right.reach + added.abs()
    carried = left.error @ right.reach + left.value.abs() @ right.error
    # Each term, or the partial sum that it joins, may underflow.
    lost = magnitude.clamp(max=left.value.shape[-1] * _LEAST_NORMAL)
    error = carried + bounds.SUM_BOUND * magnitude + lost
    return _unless_overflowing(left.value @ right.value + added, error, magnitude)


def linear(rows: Estimate, weight: Estimate, dtype: torch.dtype, bias: Tensor | None = None) -> Estimate:
    """[E, n, in] rows times [E, out, in] weights, plus an [E, out] bias."""
    right = Estimate(*(part.mT for part in gemm_operand(weight, dtype)))
    return sum_of_products(gemm_operand(rows, dtype), right, None if bias is None else bias[:, None])


def activated(preactivation: Estimate, activation: Activation) -> Estimate:
    """For [n, 2I] or [n, I]. An error in the input is followed by trying the activation across its interval."""
    value = formulas.activate(preactivation.value, activation)
    (gate, up), (gate_error, up_error) = (split(part, activation) for part in preactivation)
    low, high = gate - gate_error, gate + gate_error
    # Every curve of ordinary steepness turns between -2 and 0.
    turns = [point / (_steepness(activation) or 1) for point in (-2, -1.25, -0.75, 0)]
    gates = [low, high, *(torch.full_like(gate, point).clamp(low, high) for point in turns)]
    carried = torch.zeros_like(value)
    for pair in itertools.product(gates, (up - up_error, up + up_error)):
        carried = carried.maximum((formulas.activate(joined(*pair, activation), activation) - value).abs())
    up_size = _up_size(up.abs() + up_error, activation)
    tail = torch.stack([_share_error(point, activation) * point.abs() for point in gates]).amax(0)
    error = carried + bounds.ROW_BOUNDS[FP32] * (value.abs() + carried) + (tail + 2 * smallest(FP32)) * up_size
    # An input with no claim gives none, even where a clamp or a flat tail would hide it.
    error = torch.where((gate_error + up_error).isinf(), torch.inf, error)
    return _unless_overflowing(value, error, value.abs() + error)


def activation_grads(
    preactivation: Tensor, grad_hidden: Tensor, weights: Tensor, activation: Activation
) -> dict[str, Estimate]:
    """The outputs of `fused_activation_grad`. A kernel may multiply the factors of each in any order."""
    values, grad, weights = preactivation.double(), grad_hidden.double(), weights.double()[:, None]
    hidden, (gate, up) = activated(exact(values), activation), split(values, activation)
    up_size, share_error = _up_size(up.abs(), activation), _share_error(gate, activation)
    slopes = formulas.activation_grad(values, torch.ones_like(grad), activation)
    slope_error = bounds.ROW_BOUNDS[FP32] * slopes.abs() + joined(
        share_error * up_size, share_error * gate.abs(), activation
    )
    gain = (gate.clamp(max=activation.clamp or torch.inf).clamp(min=1) * up_size.clamp(min=1)).maximum(
        hidden.value.abs()
    )

    terms = _product(hidden, gain, grad)
    gains = joined(gain, gain, activation).maximum(slopes.abs() + slope_error)
    grads = joined(grad, grad, activation)
    return {
        "grad_preactivation": _product(Estimate(slopes, slope_error), gains, grads, weights),
        "weighted_hidden": _product(hidden, gain, weights),
        "grad_weights": sum_of_products(terms, exact(torch.ones(grad.shape[1]))),
    }


def split(preactivation: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Gate and up. An activation with no gate has its input as both."""
    pairs = (
        preactivation.unflatten(1, (-1, 2)).movedim(2, 1)
        if activation.interleaved
        else preactivation.unflatten(1, (activation.projections, -1))
    )
    return pairs[:, 0], pairs[:, -1]


def joined(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """The inverse of `split`, along axis 1."""
    return torch.stack((gate, up), 2 if activation.interleaved else 1).flatten(1, 2) if activation.gated else gate


def _up_size(up: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return torch.ones_like(up)
    return up.clamp(max=activation.clamp or torch.inf) + (abs(activation.beta) if activation.kind == "gpt_oss" else 0)


def _steepness(activation: Activation) -> float:
    """By how much `alpha` squeezes the curve along its input, beside the usual one."""
    return activation.alpha / Activation(activation.kind).alpha


def _share_error(gate: Tensor, activation: Activation) -> Tensor:
    """The absolute error of a curve's slope, and of the share of x that it passes, beyond their relative error.

    A slope crosses zero, GELU's share is 1 + erf or 1 + tanh, which cancel, and a sigmoid's exp overflows.
    """
    if activation.kind.startswith("relu"):
        return torch.zeros_like(gate)
    distance = (gate * _steepness(activation)).abs()
    cancels = distance < (16 if activation.kind.startswith("gelu") else 4)
    return torch.where(cancels, 2.0**-18, (distance < 256).double() * 256 * _LEAST_NORMAL)


def _product(first: Estimate, gain: Tensor, *factors: Tensor) -> Estimate:
    """`gain` is the most by which the factors inside `first` can magnify another."""
    value, error = first
    for factor in factors:
        value, error, gain = value * factor, error * factor.abs(), gain * factor.abs().clamp(min=1)
    return _unless_overflowing(value, error + 4 * smallest(FP32) * gain * (value != 0), gain)


def _unless_overflowing(value: Tensor, error: Tensor, reach: Tensor, limit: float = largest(FP32)) -> Estimate:
    claimed = (reach <= limit) & error.isfinite()
    return Estimate(torch.where(claimed, value, 0), torch.where(claimed, error, torch.inf))
