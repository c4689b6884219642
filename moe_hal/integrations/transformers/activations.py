"""Tells whether what an experts module computes between its GEMMs is an `Activation`.

A wrong "yes" gives wrong numbers, while a wrong "no" only costs some speed. So the code is identified, rather than the
class or the configuration, and the settings that it reads are read again on every call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers import activations

from moe_hal.options import Activation
from moe_hal.reference.formulas import GPT_OSS_ALPHA


class _Gate(NamedTuple):
    """What one of transformers' `_apply_gate` functions computes.

    Attributes:
        kind: The activation, or None if it calls the module's `act_fn`.
        limit: The module's attribute that holds the clamp.
        alpha: The one that holds the factor inside gpt-oss's sigmoid.
        clamps_late: It clamps the gate after activating it, which no `Activation` does.
    """

    kind: str | None = None
    limit: str | None = None
    alpha: str | None = None
    interleaved: bool = False
    clamps_late: bool = False


# By the last part of the name of the Python module that defines the function.
_GATES = {
    "moe": _Gate(),
    "modeling_bailing_hybrid": _Gate(limit="limit", clamps_late=True),
    "modeling_beam": _Gate(),
    "modeling_deepseek_v4": _Gate(limit="limit"),
    "modeling_glm5_next": _Gate("silu", "swiglu_limit"),
    "modeling_gpt_oss": _Gate("gpt_oss", "limit", "alpha", interleaved=True),
    "modeling_hy_v4": _Gate("silu", "swiglu_limit"),
    "modeling_hy_v4_vl": _Gate("silu", "swiglu_limit"),
    "modeling_minimax_m3_vl": _Gate("gpt_oss", "swiglu_limit", "swiglu_alpha"),
    "modeling_openai_privacy_filter": _Gate("gpt_oss", "limit", "alpha"),
    "modeling_step3p7": _Gate(limit="limit", clamps_late=True),
}
_TORCH_NAMES = ("torch", "F", "chunk", "clamp", "sigmoid", "silu", "float", "to", "dtype")

_KINDS_BY_CLASS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}


def fusable_activation(module: Any) -> Activation | None:
    """The module's activation, or None if its own code has to run."""
    if not module.has_gate:
        return Activation("relu2") if _kind(module.act_fn) == "relu2" else None
    gate = None if "_apply_gate" in module.__dict__ else _known_gate(type(module)._apply_gate)
    if gate is None:
        return None
    kind = gate.kind or _kind(module.act_fn)
    if kind is None or kind == "relu2":
        return None
    if gate.alpha is not None:
        alpha = getattr(module, gate.alpha)
        if not isinstance(alpha, float) or alpha != GPT_OSS_ALPHA:
            return None
    limit = None if gate.limit is None else getattr(module, gate.limit)
    if limit is not None and (gate.clamps_late or not isinstance(limit, (int, float)) or not limit > 0):
        return None
    return Activation(kind, limit, gate.interleaved)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _known_gate(function: Callable[..., Any]) -> _Gate | None:
    # A wrapper copies `__module__` from the function that it wraps, but has its own globals.
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    gate = _GATES.get(home.rpartition(".")[2]) if home.startswith("transformers.") else None
    if gate is None:
        return None
    # In a release where the function reads other settings than these, we no longer know what it computes.
    settings = {"act_fn" if gate.kind is None else None, gate.limit, gate.alpha} - {None}
    return gate if set(function.__code__.co_names).difference(_TORCH_NAMES) == settings else None


def _kind(act_fn: Any) -> str | None:
    if not isinstance(act_fn, nn.Module):
        return "silu" if act_fn is functional.silu else "gelu" if act_fn is functional.gelu else None
    hooked = act_fn._forward_hooks or act_fn._forward_pre_hooks or act_fn._backward_hooks or act_fn._backward_pre_hooks
    if hooked or "forward" in act_fn.__dict__:
        return None
    if type(act_fn) is nn.GELU:
        return "gelu_tanh" if act_fn.approximate == "tanh" else "gelu"
    return _KINDS_BY_CLASS.get(type(act_fn))
