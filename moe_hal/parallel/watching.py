"""Watches the loads and the optimiser steps of a module that holds sharded experts, and of its copies."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_hal.layers.shares import why_foreign
from moe_hal.layers.steps import check_steps_with, parameters_of
from moe_hal.parallel.gradients import check_summed, check_wrapped
from moe_hal.parallel.loading import check_load
from moe_hal.parallel.shares import Share, experts_in

_WATCHED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def watch(module: nn.Module) -> None:
    if module not in _WATCHED:
        module.register_load_state_dict_pre_hook(_Watch(module))


class _Watch:
    """A hook before loading. It is copied and pickled with its module, and then enrols the copy too."""

    def __init__(self, module: nn.Module | None) -> None:
        if module is not None:
            _WATCHED.add(module)
        self.module = None if module is None else weakref.ref(module)
        check_steps_with(_check_step)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watch, (self.module and self.module(),)

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
        check_load(module, state_dict, prefix)


def _check_step(optimizer: Optimizer) -> None:
    held = {id(parameter): parameter for parameter in parameters_of(optimizer)}
    modules = [module for module in _WATCHED if hasattr(module, "_modules")]  # Its unpickling may have been refused.
    inside = {id(parameter) for module in modules for parameter in module.parameters()}
    if inside.isdisjoint(held):
        return
    # What is trained along with a sharded model, such as a value head, has seen the same tokens as it.
    beside = {
        f"the optimiser's parameter {index}, outside the sharded model,": parameter
        for index, (key, parameter) in enumerate(held.items())
        if key not in inside and not isinstance(parameter, DTensor)
    }
    for module in modules:
        found = experts_in(module)
        for experts in found:
            _check_state(optimizer, experts)
        own = {name: p for name, p in module.named_parameters() if id(p) in held}
        if own and any(experts.convention is not None for experts in found):
            check_wrapped(module, own)
        elif own and found:
            check_summed(found[0], own | beside)


def _check_state(optimizer: Optimizer, experts: Share) -> None:
    """Torch's optimisers load any state without a look at it, and have no hook that could be set beforehand."""
    for name, parameter in experts.named_parameters():
        for kind, state in optimizer.state.get(parameter, {}).items():
            if isinstance(parameter, DTensor) and isinstance(state, Tensor) and state.ndim:
                if not isinstance(state, DTensor) or state.ndim != parameter.ndim:
                    reason: str | None = "was saved under another plan, or with none"
                else:
                    reason = why_foreign(state, parameter.device_mesh)
                if reason:
                    raise ValueError(f"the optimiser's {kind} for the experts' {name} {reason}")
