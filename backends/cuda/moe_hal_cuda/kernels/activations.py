"""The activations and their slopes, in fp32. Limits are applied with `where`, since `minimum` would drop a NaN."""

import math

import triton
import triton.language as tl

from moe_hal.options import Activation

_GPT_OSS_ALPHA = tl.constexpr(1.702)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(z)) / 2 is sigmoid(2z), so this is twice the usual constant.
_TANH_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_TANH_CUBIC = tl.constexpr(0.044715)


def limit_of(activation: Activation) -> float | None:
    return None if activation.clamp is None else float(activation.clamp)


@triton.jit
def rectify(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, 0.0, values)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    gate, up = _limited(gate, up, limit, KIND)
    return gate * _openness(gate, KIND) * up


@triton.jit
def gated_with_slopes(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The activation, and its slopes along gate and up, as if no limit were reached."""
    gate, up = _limited(gate, up, limit, KIND)
    openness = _openness(gate, KIND)
    if KIND == "gelu":
        opening = tl.exp(-0.5 * gate * gate) * _NORMAL_PEAK
    else:
        opening = openness * (1 - openness)
        if KIND == "gpt_oss":
            opening *= _GPT_OSS_ALPHA
        if KIND == "gelu_tanh":
            opening *= (1 + 3 * gate * gate * _TANH_CUBIC) * _TANH_FACTOR
    return gate * openness * up, (openness + gate * opening) * up, gate * openness


@triton.jit
def _limited(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    if limit is not None:
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if KIND == "gpt_oss":
        up += 1
    return gate, up


@triton.jit
def _openness(gate: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Every gate function is its argument times this."""
    if KIND == "gelu":
        openness = 0.5 + 0.5 * tl.erf(gate * _SQRT_HALF)
    elif KIND == "gelu_tanh":
        openness = _sigmoid(gate * _TANH_FACTOR * (1 + gate * gate * _TANH_CUBIC))
    elif KIND == "gpt_oss":
        openness = _sigmoid(gate * _GPT_OSS_ALPHA)
    else:
        openness = _sigmoid(gate)
    return openness


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    """`exp` and a division each test their range and rescale, and tensor cores idle while a GEMM's epilogue runs."""
    root = tl.rsqrt(1 + tl.exp2(-values * _LOG2_E))
    return root * root
