"""Score functions and activations, with their derivatives. All results are fp32, or float64 for float64 inputs."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.options import Activation

RENORMALIZE_EPSILON = 1e-20
GPT_OSS_ALPHA = 1.702


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(values: Tensor) -> Tensor:
    return values.to(sum_dtype(values.dtype))


def scores(logits: Tensor, score: str) -> Tensor:
    logits = widen(logits)
    if score == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if score == "sigmoid" else functional.softplus(logits).sqrt()


def scores_grad(logits: Tensor, grad: Tensor, score: str) -> Tensor:
    """The logits' gradient, given the scores'."""
    values = scores(logits, score)
    if score == "softmax":
        return values * (grad - (grad * values).sum(-1, keepdim=True))
    if score == "sigmoid":
        return grad * values * (-widen(logits)).sigmoid()
    # Where softplus underflows, the slope tends to 0, not to 0/0.
    return grad * torch.where(values == 0, 0, widen(logits).sigmoid() / (2 * values))


def pick(values: Tensor, ids: Tensor) -> Tensor:
    """values[t, ids[t, k]], and 0 for id -1."""
    return torch.where(ids >= 0, values.gather(1, ids.clamp(min=0).long()), 0)


def activate(preactivation: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return widen(preactivation).relu().square()
    gate, up = _clamped(*_split(widen(preactivation), activation), activation)
    return _gate_function(gate, activation.kind) * up


def activation_grad(preactivation: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    """The pre-activation's gradient, given the activation's."""
    if not activation.gated:
        return 2 * widen(preactivation).relu() * grad
    raw_gate, raw_up = _split(widen(preactivation), activation)
    gate, up = _clamped(raw_gate, raw_up, activation)
    grad_gate = _gate_function_grad(gate, grad * up, activation.kind)
    grad_up = grad * _gate_function(gate, activation.kind)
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
    return gate, up + 1 if activation.kind == "gpt_oss" else up


def _gate_function(gate: Tensor, kind: str) -> Tensor:
    if kind == "silu":
        return functional.silu(gate)
    if kind == "gpt_oss":
        return gate * (GPT_OSS_ALPHA * gate).sigmoid()
    return functional.gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none")


def _gate_function_grad(gate: Tensor, grad: Tensor, kind: str) -> Tensor:
    if kind in ("silu", "gpt_oss"):
        # gate · sigmoid(a · gate) has the slope of silu at a · gate.
        return cast(Tensor, torch.ops.aten.silu_backward(grad, GPT_OSS_ALPHA * gate if kind == "gpt_oss" else gate))
    return cast(Tensor, torch.ops.aten.gelu_backward(grad, gate, approximate="tanh" if kind == "gelu_tanh" else "none"))
