"""Tells whether what an experts module computes between its GEMMs is an `Activation`.

A wrong "yes" gives wrong numbers, while a wrong "no" only costs some speed. So each of transformers' own functions is
tried once on sample values, and is fused as whichever formula gives the same results and gradients. The settings that
it reads are read again on every call. Anyone else's function is always called.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from transformers import activations

from moe_hal.integrations.transformers.trials import tried_once
from moe_hal.layers.shortcuts import member
from moe_hal.options import Activation
from moe_hal.reference.formulas import activate
from moe_hal.tracing import constant_when_compiled


class _Gate(NamedTuple):
    """What one of transformers' `_apply_gate` functions computes.

    Attributes:
        kind: The activation, or None if it calls the module's `act_fn`.
        limit: The module's attribute that holds the clamp.
        alpha: The one that holds the factor inside gpt-oss's sigmoid.
        with_limit: It matched with a limit. Some clamp the gate after activating it, which no `Activation` does.
        without_limit: It matched with None for a limit.
    """

    kind: str | None
    limit: str | None
    alpha: str | None
    interleaved: bool
    with_limit: bool = True
    without_limit: bool = True


_LIMIT_NAMES = ("limit", "swiglu_limit")
_ALPHA_NAMES = ("alpha", "swiglu_alpha")
_FP32_MAX = torch.finfo(torch.float32).max

_KINDS_BY_CLASS = {
    nn.GELU: "gelu",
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
_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    **{kind: function for function, kind in _KINDS_BY_FUNCTION},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
# What each of those functions is called with a gate, and without one.
_GATED_KINDS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"}
_UNGATED_KINDS = {"silu": "silu_ungated", "gelu": "gelu_ungated", "relu": "relu", "relu2": "relu2"}

# Checking an `Activation`'s fields takes longer than all the rest of this choice.
_remembered_activation = lru_cache(maxsize=256)(Activation)


def fusable_activation(module: Any) -> Activation | None:
    """The module's activation, or None if its own code has to run."""
    if not module.has_gate:
        kind = _UNGATED_KINDS.get(_kind(member(module, "act_fn")))
        return None if kind is None else _activation(kind)
    gate = None if "_apply_gate" in module.__dict__ else _known_gate(type(module)._apply_gate)
    return None if gate is None else _activation_of(gate, module)


def _activation_of(gate: _Gate, module: Any) -> Activation | None:
    kind = gate.kind or _GATED_KINDS.get(_kind(member(module, "act_fn")))
    if kind is None:
        return None
    limit = None if gate.limit is None else getattr(module, gate.limit)
    if not (gate.without_limit if limit is None else gate.with_limit and isinstance(limit, (int, float)) and limit > 0):
        return None
    if gate.alpha is None:
        return _activation(kind, limit, gate.interleaved)
    alpha = getattr(module, gate.alpha)
    if not isinstance(alpha, (int, float)) or not abs(alpha) <= _FP32_MAX:
        return None
    return _activation(kind, limit, gate.interleaved, alpha)


def _activation(*fields: Any) -> Activation:
    return Activation(*fields) if is_dynamo_compiling() else _remembered_activation(*fields)


def _kind(act_fn: Any) -> str:
    """The function that `act_fn` computes, or "" for an unknown one."""
    kind = type(act_fn)
    if kind not in _KINDS_BY_CLASS:
        return next((name for function, name in _KINDS_BY_FUNCTION if act_fn is function), "")
    hooked = act_fn._forward_hooks or act_fn._forward_pre_hooks or act_fn._backward_hooks or act_fn._backward_pre_hooks
    if hooked or "forward" in act_fn.__dict__ or not _is_as_named(kind, kind.forward):
        return ""
    return "gelu_tanh" if kind is nn.GELU and act_fn.approximate == "tanh" else _KINDS_BY_CLASS[kind]


@constant_when_compiled
def _known_gate(function: Callable[..., Any]) -> _Gate | None:
    return tried_once(_identify, function)  # type: ignore[no-any-return]


@constant_when_compiled
def _is_as_named(kind: type, forward: Callable[..., Any]) -> bool:
    return tried_once(_computes_its_curve, kind, forward)  # type: ignore[no-any-return]


def _computes_its_curve(kind: type, forward: Callable[..., Any]) -> bool:
    return _is_library_code(forward) and _agree(partial(forward, kind()), _CURVES[_KINDS_BY_CLASS[kind]])


def _is_library_code(function: Callable[..., Any]) -> bool:
    # A wrapper copies `__module__` from the function that it wraps, but has its own globals.
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("transformers.", "torch.nn."))


class _Probe:
    """Passes for an experts module that has any of the known settings, and notes every name that is asked of it."""

    # No model has such an `act_fn` or such settings, so a formula or a constant cannot pass for them.
    FACTOR = 3.0
    SETTINGS = ((2.3, 0.6), (1e5, 2.9))

    def __init__(self, asked: set[str], limit: float | None, alpha: float) -> None:
        self._asked, self._limit, self._alpha = asked, limit, alpha
        self._settings: dict[str, Any] = dict.fromkeys(_LIMIT_NAMES, limit) | dict.fromkeys(_ALPHA_NAMES, alpha)
        self._settings["act_fn"] = lambda x: self.FACTOR * functional.silu(x)

    def __getattr__(self, name: str) -> Any:
        self._asked.add(name)
        if name not in self._settings:
            raise AttributeError(name)
        return self._settings[name]


def _identify(function: Callable[..., Any]) -> _Gate | None:
    if not _is_library_code(function):
        return None
    asked: set[str] = set()
    limited = [_Probe(asked, limit, alpha) for limit, alpha in _Probe.SETTINGS]
    unlimited = [_Probe(asked, None, alpha) for _, alpha in _Probe.SETTINGS]
    for probe in (*limited, *unlimited):
        _results(partial(function, probe))
    for gate in _candidates(set(asked)):
        verdicts = [all(_computes(function, gate, probe) for probe in probes) for probes in (limited, unlimited)]
        if any(verdicts):
            return gate._replace(with_limit=verdicts[0], without_limit=verdicts[1])
    return None


def _candidates(settings: set[str]) -> Iterator[_Gate]:
    """The gates that read exactly these settings."""
    kinds = [None] if "act_fn" in settings else ["silu", "gpt_oss", "gelu", "gelu_tanh"]
    for kind, limit, alpha in product(kinds, (None, *_LIMIT_NAMES), (None, *_ALPHA_NAMES)):
        if {limit, alpha} - {None} == settings - {"act_fn"} and (alpha is None or kind == "gpt_oss"):
            yield from (_Gate(kind, limit, alpha, interleaved) for interleaved in (False, True))


def _computes(function: Callable[..., Any], gate: _Gate, probe: _Probe) -> bool:
    limit, alpha = probe._limit if gate.limit else None, probe._alpha if gate.alpha else Activation.alpha
    activation, factor = (
        Activation(gate.kind or "silu", limit, gate.interleaved, alpha),
        1 if gate.kind else probe.FACTOR,
    )
    return _agree(partial(function, probe), lambda rows: factor * activate(rows, activation))


def _agree(theirs: Callable[[Tensor], Tensor], ours: Callable[[Tensor], Tensor]) -> bool:
    found, expected = _results(theirs), _results(ours)
    # Some families compute in fp32.
    return len(found) == len(expected) and all(
        one.shape == other.shape and torch.allclose(one.double(), other, rtol=1e-5, atol=1e-6)
        for one, other in zip(found, expected, strict=True)
    )


def _results(function: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """Its values and slopes on a grid of gates and ups, or nothing if it fails."""
    sizes = torch.logspace(-3, 6, 28, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    rows = torch.cartesian_prod(values, values).view(-1, 8)
    # Each pair side by side, and then in two halves.
    rows = torch.cat([rows, rows.view(-1, 4, 2).mT.flatten(1)]).requires_grad_()
    try:
        result = function(rows)
        return result.detach(), *torch.autograd.grad(result.sum(), rows)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return ()
