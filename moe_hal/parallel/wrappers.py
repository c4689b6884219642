"""Refuses what would take a rank's share for the whole: DDP, FSDP, or an exported program.

DDP and FSDP average gradients, where the experts' are sums. And DDP starts by copying rank 0's share to all.
"""

import gc
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from moe_hal.layers.parents import instances_of
from moe_hal.tracing import is_exporting

_WRAPPERS = {DistributedDataParallel: "DDP", FullyShardedDataParallel: "FSDP", FSDPModule: "FSDP"}
# The functions that set them up, by module and name.
_SET_UPS = {
    ("torch.nn.parallel.distributed", "__init__"): "DDP",
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "__init__"): "FSDP",
    ("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard"): "FSDP",
    ("torch.distributed._composable.replicate", "init"): "DDP",
    ("torch.distributed._composable.replicate_with_fsdp", "replicate"): "FSDP",
}


class Unwrappable(nn.Module):
    """Stops a wrapper that is being put around any module that contains this one.

    Torch has no hook for that. But each wrapper walks the modules before it changes any, so the walk looks at who asks.
    """

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        _check_callers()
        return super().named_modules(*arguments, **options)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        _check_callers()
        return super().named_children()


def check_none_inside(model: nn.Module, *_: object) -> None:
    """It also serves as a forward pre-hook, for the parts of a layer that are wrapped later."""
    for wrapper, name in _WRAPPERS.items():
        if isinstance(model, wrapper):
            _refuse(name)
    for child in model._modules.values():
        if child is not None:
            check_none_inside(child)


def check_not_exporting() -> None:
    if is_exporting():
        raise ValueError("sharded experts cannot be exported, since one rank's program would pass for another's")


def check_none_around(layers: list[nn.Module]) -> None:
    if _wrapper_around(layers):
        gc.collect()  # It may be one that the program has dropped.
        if name := _wrapper_around(layers):
            _refuse(name)


def _wrapper_around(layers: list[nn.Module]) -> str | None:
    for found in instances_of(*_WRAPPERS):
        if "_modules" in vars(found) and not set(layers).isdisjoint(found.modules()):
            return next(name for wrapper, name in _WRAPPERS.items() if isinstance(found, wrapper))
    return None


def _check_callers() -> None:
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None:
        if name := _SET_UPS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            _refuse(name)
        frame = frame.f_back


def _refuse(name: str) -> NoReturn:
    raise ValueError(
        f"{name} cannot be combined with sharded experts, whose weights or gradients it would make wrong; leave it "
        "out, give the mesh a leading dimension for data parallelism, and call sum_gradients before each step"
    )
