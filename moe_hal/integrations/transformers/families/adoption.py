"""Gives another family's classes and modules what transformers' `use_experts_implementation` would."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_hal.integrations.peft.targets import is_sharded

IMPLEMENTATION = "moe_hal"

# The attributes that describe the experts in each class's modules.
_DESCRIPTIONS: dict[type, dict[str, Any]] = {}


def divert(kind: type, name: str, ours: Callable[..., Any], when: Callable[..., bool]) -> None:
    """Makes a method call `ours` instead, if `when` says so. Both take the method's arguments."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return (ours if when(*arguments, **options) else original)(*arguments, **options)

    setattr(kind, name, method)


def serve(kind: type, **description: Any) -> None:
    """Teaches the interface's call to a class that holds experts' matrices. Its own has another count of arguments."""
    _DESCRIPTIONS[kind] = description | {"_is_expert_parallel": False}
    divert(kind, "forward", _forward, _has_routes)
    divert(kind, "__getstate__", _state_that_registers, uses_moe_hal)


class _Registration:
    """Unpickling it imports and registers moe_hal, without which the model would quietly run its own code."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        from moe_hal.integrations.transformers.experts import ensure_registered  # That file imports this one.

        return ensure_registered, ()


def _state_that_registers(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = nn.Module.__getstate__(module)
    return state | {"_registration": _Registration()}


def _has_routes(module: Any, *arguments: Any, **options: Any) -> bool:
    if len(arguments) == 3 and "expert_w2" not in options:  # DBRX's own has four.
        return True
    if uses_moe_hal(module):
        raise ValueError(
            f"{type(module).__name__} is set to {IMPLEMENTATION!r}, but the code around it does not pass its routes, "
            "so moe_hal cannot serve it; use transformers' own block, or leave the experts in floats and on 'eager'"
        )
    return False


def _forward(module: Any, *arguments: Any, **options: Any) -> Any:
    return ALL_EXPERTS_FUNCTIONS[IMPLEMENTATION](module, *arguments, **options)


def adopt(module: nn.Module, config: Any = None) -> None:
    """Describes each of these families' experts in `module` that is new, and gives it its model's config."""
    config = module.config if isinstance(module, PreTrainedModel) else config
    if config is not None and "config" not in vars(module):
        for kind, description in _DESCRIPTIONS.items():
            if isinstance(module, kind):
                vars(module).update(description, config=config)
    # accelerate's hook keeps the method that the class had at the time.
    kept = getattr(vars(module).get("_old_forward"), "__func__", None)
    if kept is not None and kept is getattr(type(module).forward, "__wrapped__", None) and _is_diverted(module):
        vars(module)["_old_forward"] = functools.partial(type(module).forward, module)
    for child in module.children():
        adopt(child, config)


def _is_diverted(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__globals__", None) is globals()


def uses_moe_hal(experts: nn.Module) -> bool:
    """Whether these experts, or those inside this wrapper, are set to moe_hal or can run on nothing else."""
    if "config" not in experts.__dict__:
        return any(uses_moe_hal(child) for child in experts.children())
    # A quantiser's stand-in may hold modules that have a config for their own ends.
    return "_is_expert_parallel" in experts.__dict__ and (
        experts.__dict__["config"]._experts_implementation == IMPLEMENTATION or is_sharded(experts)
    )


def run_each_route(experts: nn.Module, rows: Tensor, ids: Tensor, weights: Tensor | None = None) -> Tensor:
    """Gives [T, K, out] for `rows` [T, K, in]: each route has an input of its own, so it passes for a token."""
    rows = rows.flatten(0, 1)
    weights = rows.new_ones(rows.shape[0], 1) if weights is None else weights.reshape(-1, 1)
    result: Tensor = experts(rows, ids.reshape(-1, 1), weights)
    return result.view(*ids.shape, result.shape[-1])
