"""The activations and their slopes, in fp32. Limits are applied with `where`, since `minimum` would drop a NaN."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_hal.backend import Activation

_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(z)) / 2 is sigmoid(2z), so this is twice the usual constant.
_TANH_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_TANH_CUBIC = tl.constexpr(0.044715)
# Past this the sigmoid is 0 or 1. A square that overflowed would make the slope 0 times infinity.
_SATURATED_SQUARE = tl.constexpr(1e4)


class Settings(NamedTuple):
    """An activation's numbers as a kernel argument. Those that it does not have are None."""

    limit: Any
    alpha: Any
    beta: Any


def settings_of(activation: Activation) -> Settings:
    limit = None if activation.clamp is None else float(activation.clamp)
    if activation.kind == "gpt_oss":
        return Settings(limit, float(activation.alpha), float(activation.beta))
    return Settings(limit, None, None)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, settings: Settings, KIND: tl.constexpr) -> tl.tensor:
    gate, up = _limited(gate, up, settings)
    return curve(gate, settings, KIND)[0] * up


@triton.jit
def gated_with_slopes(gate: tl.tensor, up: tl.tensor, settings: Settings, KIND: tl.constexpr) -> tl.tuple:
    """The activation, and its slopes along gate and up, as if no limit were reached."""
    gate, up = _limited(gate, up, settings)
    value, slope = curve(gate, settings, KIND)
    return value * up, slope * up, value


@triton.jit
def curve(x: tl.tensor, settings: Settings, KIND: tl.constexpr) -> tl.tuple:
    """The function of the gate, or of the only input, and its slope. The compiler drops a slope that is not used."""
    if KIND == "relu":
        value, slope = _rectify(x), tl.where(x <= 0, 0.0, 1.0)
    elif KIND == "relu2":
        value, slope = _rectify(x) * _rectify(x), 2 * _rectify(x)
    elif KIND == "gelu" or KIND == "gelu_ungated":
        share = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
        value, slope = x * share, share + x * (tl.exp(-0.5 * x * x) * _NORMAL_PEAK)
    elif KIND == "gelu_tanh":
        inner = x * _TANH_FACTOR * (1 + x * x * _TANH_CUBIC)
        square = tl.minimum(x * x, _SATURATED_SQUARE)
        value, slope = _times_sigmoid(x, inner, (1 + 3 * square * _TANH_CUBIC) * _TANH_FACTOR)
    elif KIND == "gpt_oss":
        value, slope = _times_sigmoid(x, x * settings.alpha, settings.alpha)
    else:
        tl.static_assert(KIND == "silu" or KIND == "silu_ungated", "no formula for this activation")
        value, slope = _times_sigmoid(x, x, 1.0)
    return value, slope


@triton.jit
def _limited(gate: tl.tensor, up: tl.tensor, settings: Settings) -> tl.tuple:
    if settings.limit is not None:
        limit = settings.limit
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if settings.beta is not None:
        up += settings.beta
    return gate, up


@triton.jit
def _rectify(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, 0.0, values)


@triton.jit
def _times_sigmoid(x: tl.tensor, inner: tl.tensor, inner_slope: tl.tensor) -> tl.tuple:
    """x · sigmoid(inner), and its slope."""
    share = _sigmoid(inner)
    return x * share, share + x * (share * (1 - share) * inner_slope)


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    """`exp` and a division each test their range and rescale, and tensor cores idle while a GEMM's epilogue runs."""
    root = tl.rsqrt(1 + tl.exp2(-values * _LOG2_E))
    return root * root
