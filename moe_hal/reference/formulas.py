"""Score functions and activations, with their derivatives. All results are fp32, or float64 for float64 inputs."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.options import Activation

RENORMALIZE_EPSILON = 1e-20
# Below this softplus is exp, and about to underflow in fp32, though its root is not.
_SOFTPLUS_TAIL = -80.0
# Past this every curve's slope is 0 or 1, even in float64. Far past it, torch's formulas multiply 0 by infinity.
_SATURATED = 1000.0


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(values: Tensor) -> Tensor:
    return values.to(sum_dtype(values.dtype))


def scores(logits: Tensor, score: str) -> Tensor:
    logits = widen(logits)
    if score == "softmax":
        return logits.softmax(-1)
    if score == "sigmoid":
        return logits.sigmoid()
    return torch.where(logits < _SOFTPLUS_TAIL, (logits / 2).exp(), functional.softplus(logits).sqrt())


def scores_grad(logits: Tensor, grad: Tensor, score: str) -> Tensor:
    """The logits' gradient, given the scores'."""
    values = scores(logits, score)
    if score == "softmax":
        return values * (grad - (grad * values).sum(-1, keepdim=True))
    if score == "sigmoid":
        return grad * values * (-widen(logits)).sigmoid()
    return grad * torch.where(logits < _SOFTPLUS_TAIL, values, widen(logits).sigmoid() / values) / 2


def pick(values: Tensor, ids: Tensor) -> Tensor:
    """values[t, ids[t, k]], and 0 for id -1."""
    return torch.where(ids >= 0, values.gather(1, ids.clamp(min=0).long()), 0)


def activate(preactivation: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return _curve(widen(preactivation), activation)
    gate, up = _clamped(*_split(widen(preactivation), activation), activation)
    return _curve(gate, activation) * up


def activation_grad(preactivation: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    """The pre-activation's gradient, given the activation's."""
    if not activation.gated:
        return _curve_grad(widen(preactivation), grad, activation)
    raw_gate, raw_up = _split(widen(preactivation), activation)
    gate, up = _clamped(raw_gate, raw_up, activation)
    grad_gate = _curve_grad(gate, grad * up, activation)
    grad_up = grad * _curve(gate, activation)
    if activation.clamp is not None:
        grad_gate = torch.where(raw_gate > activation.clamp, 0, grad_gate)
        grad_up = torch.where(raw_up.abs() > activation.clamp, 0, grad_up)
    return torch.stack((grad_gate, grad_up), dim=2 if activation.interleaved else 1).flatten(1)


def _split(preactivation: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.interleaved:
        return preactivation[:, 0::2], preactivation[:, 1::2]
    width = preactivation.shape[1] // 2
    return preactivation[:, :width], preactivation[:, width:]


def _clamped(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.clamp is not None:
        gate, up = gate.clamp(max=activation.clamp), up.clamp(-activation.clamp, activation.clamp)
    return gate, up + activation.beta if activation.kind == "gpt_oss" else up


def _curve(x: Tensor, activation: Activation) -> Tensor:
    """The function of the gate, or of the only input."""
    match activation.kind:
        case "silu" | "silu_ungated":
            return functional.silu(x)
        case "gelu" | "gelu_ungated":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "gpt_oss":
            return x * (activation.alpha * x).sigmoid()
        case "relu":
            return x.relu()
        case "relu2":
            return x.relu().square()
    raise NotImplementedError(f"the reference has no formula for {activation.kind!r}")


def _curve_grad(x: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    match activation.kind:
        case "silu" | "silu_ungated":
            return cast(Tensor, torch.ops.aten.silu_backward(grad, x))
        case "gelu" | "gelu_ungated":
            return cast(Tensor, torch.ops.aten.gelu_backward(grad, x))
        case "gelu_tanh":
            return cast(
                Tensor, torch.ops.aten.gelu_backward(grad, x.clamp(-_SATURATED, _SATURATED), approximate="tanh")
            )
        case "gpt_oss":
            # x · sigmoid(a · x) has the slope of silu at a · x.
            return cast(
                Tensor, torch.ops.aten.silu_backward(grad, (activation.alpha * x).clamp(-_SATURATED, _SATURATED))
            )
        case "relu":
            return grad * ~(x <= 0)
        case "relu2":
            return 2 * x.relu() * grad
    raise NotImplementedError(f"the reference has no derivative for {activation.kind!r}")
