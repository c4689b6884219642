"""vLLM's activations: an `Activation` where a kernel can fuse it, and otherwise a function of the first GEMM's rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.integrations.vllm.refusals import UnservedError
from moe_hal.options import Activation

# What vLLM's kernels take where a model gives no limit.
_DEFAULT_LIMIT = 7.0

_PLAIN = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "silu_no_mul": "silu_ungated",
    "gelu_no_mul": "gelu_ungated",
    "relu2_no_mul": "relu2",
}


def activation_of(moe: Any) -> Activation | Callable[[Tensor], Tensor]:
    """The activation of a layer whose `FusedMoEConfig` is `moe`."""
    name, limit = moe.activation.value, moe.swiglu_limit
    match name:
        case _ if name in _PLAIN:
            return Activation(_PLAIN[name])
        case "silu":
            return Activation("silu", limit)
        case "swigluoai":
            alpha, beta = _given(moe.swiglu_alpha, Activation.alpha), _given(moe.swiglu_beta, Activation.beta)
            return Activation("gpt_oss", _given(limit, _DEFAULT_LIMIT), True, alpha, beta)
        case "swigluoai_uninterleave":
            return Activation("gpt_oss", limit, False, _given(moe.swiglu_alpha, 1.0), _given(moe.swiglu_beta, 0.0))
        case "gelu_tanh_no_mul":
            return partial(functional.gelu, approximate="tanh")
        case "relu2":
            return _gated_relu2
        case "swiglustep":
            return partial(_swiglu_step, limit=_given(limit, _DEFAULT_LIMIT))
        case "situ" if moe.activation_situ_beta is not None:
            return partial(_situ, beta=moe.activation_situ_beta, linear_beta=moe.activation_situ_linear_beta)
    raise UnservedError(f"the activation {name!r}", "it does not know the formula, or the model gives no constants")


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _gated_relu2(rows: Tensor) -> Tensor:
    gate, up = rows.float().chunk(2, dim=-1)
    return gate.relu().square() * up


def _swiglu_step(rows: Tensor, limit: float) -> Tensor:
    """Unlike an `Activation`'s clamp, this one comes after SiLU."""
    gate, up = rows.float().chunk(2, dim=-1)
    return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def _situ(rows: Tensor, beta: float, linear_beta: float | None) -> Tensor:
    gate, up = rows.float().chunk(2, dim=-1)
    if linear_beta is not None and linear_beta > 0:
        up = linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up
