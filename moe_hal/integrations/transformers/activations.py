"""Tells whether what an experts module computes between its GEMMs is an `Activation`.

A wrong "yes" gives wrong numbers, while a wrong "no" only costs some speed. So the code is identified, rather than the
class or the configuration. It is tried once on sample values, in case a release has changed it, and the settings that
it reads are read again on every call.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from transformers import activations

from moe_hal.options import Activation
from moe_hal.reference.formulas import activate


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
_FP32_MAX = torch.finfo(torch.float32).max

_KINDS_BY_CLASS = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_KINDS_BY_FUNCTION = ((functional.silu, "silu"), (functional.gelu, "gelu"), (functional.relu, "relu"))
# What each of those functions is called with a gate, and without one.
_GATED_KINDS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"}
_UNGATED_KINDS = {"silu": "silu_ungated", "gelu": "gelu_ungated", "relu": "relu", "relu2": "relu2"}


def fusable_activation(module: Any) -> Activation | None:
    """The module's activation, or None if its own code has to run."""
    if not module.has_gate:
        kind = _UNGATED_KINDS.get(_kind(module.act_fn))
        return None if kind is None else Activation(kind)
    gate = None if "_apply_gate" in module.__dict__ else _known_gate(type(module)._apply_gate)
    return None if gate is None else _activation_of(gate, module)


def _activation_of(gate: _Gate, module: Any) -> Activation | None:
    kind = gate.kind or _GATED_KINDS.get(_kind(module.act_fn))
    if kind is None:
        return None
    limit = None if gate.limit is None else getattr(module, gate.limit)
    if limit is not None and (gate.clamps_late or not isinstance(limit, (int, float)) or not limit > 0):
        return None
    if gate.alpha is None:
        return Activation(kind, limit, gate.interleaved)
    alpha = getattr(module, gate.alpha)
    if not isinstance(alpha, (int, float)) or not abs(alpha) <= _FP32_MAX:
        return None
    return Activation(kind, limit, gate.interleaved, alpha)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _known_gate(function: Callable[..., Any]) -> _Gate | None:
    return _identify(function)


@cache
def _identify(function: Callable[..., Any]) -> _Gate | None:
    # A wrapper copies `__module__` from the function that it wraps, but has its own globals.
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    gate = _GATES.get(home.rpartition(".")[2]) if home.startswith("transformers.") else None
    if gate is None:
        return None
    # In a release where the function reads other settings than these, we no longer know what it computes.
    settings = {"act_fn" if gate.kind is None else None, gate.limit, gate.alpha} - {None}
    reads_those = set(function.__code__.co_names).difference(_TORCH_NAMES) == settings
    return gate if reads_those and _computes(function, gate) else None


def _computes(function: Callable[..., Any], gate: _Gate) -> bool:
    """Whether `function` agrees with the reference on a grid of gates and ups, with settings that no model has."""
    # The first call may come under a mode that traces tensors or makes them fake.
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        sizes = torch.logspace(-3, 6, 28, dtype=torch.float64, device="cpu")
        values = torch.cat([-sizes, sizes])
        rows = torch.cartesian_prod(values, values).view(-1, 8)
        rows = torch.cat([rows, rows.view(-1, 4, 2).mT.flatten(1)])  # Each pair side by side, and then in two halves.
        for limit, alpha in ((2.3, 0.6), (1e5, 2.9)):
            settings = {"act_fn": functional.silu, gate.limit: None if gate.clamps_late else limit, gate.alpha: alpha}
            module = SimpleNamespace(**{name: value for name, value in settings.items() if name is not None})
            activation = _activation_of(gate, module)
            assert activation is not None
            try:
                # Some families compute in fp32.
                torch.testing.assert_close(function(module, rows), activate(rows, activation), rtol=1e-5, atol=1e-6)
            except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
                return False
    return True


def _kind(act_fn: Any) -> str:
    """The function that `act_fn` computes, or "" for an unknown one."""
    if not isinstance(act_fn, nn.Module):
        return next((kind for function, kind in _KINDS_BY_FUNCTION if act_fn is function), "")
    hooked = act_fn._forward_hooks or act_fn._forward_pre_hooks or act_fn._backward_hooks or act_fn._backward_pre_hooks
    if hooked or "forward" in act_fn.__dict__:
        return ""
    if type(act_fn) is nn.GELU:
        return "gelu_tanh" if act_fn.approximate == "tanh" else "gelu"
    return _KINDS_BY_CLASS.get(type(act_fn), "")
