"""Refuses what would take a rank's share for the whole: some wrappers, some orders of wrapping, and exporting."""

import gc
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from moe_hal.layers.parents import instances_of
from moe_hal.tracing import is_exporting

_WRAPPERS = {DistributedDataParallel: "DDP", FullyShardedDataParallel: "FSDP", FSDPModule: "FSDP"}
# The functions that set wrappers up, by module and name.
_UNFIT_SET_UPS = {
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "__init__"): "FSDP1",
    ("torch.distributed._composable.replicate", "init"): "replicate",
}
_ALL_SET_UPS = _UNFIT_SET_UPS | {
    ("torch.nn.parallel.distributed", "__init__"): "DDP",
    ("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard"): "FSDP",
    ("torch.distributed._composable.replicate_with_fsdp", "replicate"): "FSDP",
}


class WrapperGuard(nn.Module):
    """Stops a wrapper that cannot serve sharded experts from being put around any module that contains this one.

    Torch has no hook for that. But each wrapper walks the modules before it changes any, so the walk looks at who asks.
    """

    set_ups = _UNFIT_SET_UPS
    advice = "use fully_shard or DistributedDataParallel"

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        _check_callers(self)
        return super().named_modules(*arguments, **options)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        _check_callers(self)
        return super().named_children()


class Unwrappable(WrapperGuard):
    """For experts that are cut for serving, which a wrapper cannot tell from whole ones."""

    set_ups = _ALL_SET_UPS
    advice = "leave it out, or load the model whole and call shard_experts"


def wrapper_inside(model: nn.Module, allowed: type | None = None) -> str | None:
    for wrapper, name in _WRAPPERS.items():
        if wrapper is not allowed and isinstance(model, wrapper):
            return name
    for child in model._modules.values():
        if child is not None and (found := wrapper_inside(child, allowed)):
            return found
    return None


def outside_wrappers(model: nn.Module) -> Iterator[nn.Parameter]:
    if not isinstance(model, tuple(_WRAPPERS)):
        yield from model.parameters(recurse=False)
        for child in model.children():
            yield from outside_wrappers(child)


def check_one_wrapper(model: nn.Module, allowed: type | None = None) -> None:
    """For a wrapper that is being put around `model`."""
    if name := wrapper_inside(model, allowed):
        raise ValueError(f"this model has sharded experts and {name} already; use either fully_shard or one DDP")


def check_none_inside(layer: nn.Module, *_: object) -> None:
    """A forward pre-hook. The wrapper around a layer has set its `loss_scale`, and has looked inside it."""
    if getattr(layer, "loss_scale", None) is None and (name := wrapper_inside(layer)):
        raise ValueError(
            f"{name} holds only a part of a sharded layer; wrap the layer or the whole model too, and call that"
        )


def check_unwrapped(model: nn.Module, layers: list[nn.Module]) -> None:
    """For `shard_experts`, whose new parameters a wrapper would not know."""
    name = wrapper_inside(model)
    if name is None and _wrapper_around(layers):
        gc.collect()  # It may be one that the program has dropped.
        name = _wrapper_around(layers)
    if name:
        raise ValueError(f"{name} holds this model or a part of it already; call shard_experts first, and then wrap it")


def check_not_exporting() -> None:
    if is_exporting():
        raise ValueError("sharded experts cannot be exported, since one rank's program would pass for another's")


def _wrapper_around(layers: list[nn.Module]) -> str | None:
    # FSDP2 makes a class for each kind of module, and each class would lengthen the search. Torch lists those modules.
    composed = [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule)]
    for found in (*composed, *instances_of(DistributedDataParallel, FullyShardedDataParallel)):
        if "_modules" in vars(found) and not set(layers).isdisjoint(found.modules()):
            return next(name for wrapper, name in _WRAPPERS.items() if isinstance(found, wrapper))
    return None


def _check_callers(guard: WrapperGuard) -> None:
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None:
        if name := guard.set_ups.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            raise ValueError(
                f"{name} cannot be combined with sharded experts, whose weights or gradients it would make wrong; "
                + guard.advice
            )
        frame = frame.f_back
