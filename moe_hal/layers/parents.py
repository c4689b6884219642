"""Finds what holds a module, which does not know its parents. Every live object refers to its class, though."""

import gc
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def instances_of(*kinds: type) -> list[Any]:
    """Those of subclasses too. Some may have been dropped by the program, or have failed in their construction."""
    every = {found for kind in kinds for found in _with_subclasses(kind)}
    return [found for found in gc.get_referrers(*every) if type(found) in every]


def stop_ddp_around(modules: Collection[nn.Module]) -> None:
    """DDP averages only the parameters that it first found. It may be done with training, so it raises when it runs."""
    if not (modules and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    # What `replicate` leaves beside a module, which it turns into its own wrapper.
    composed = getattr(sys.modules.get("torch.distributed._composable.replicate"), "_ReplicateState", None)
    for found in instances_of(DistributedDataParallel, *filter(None, [composed])):
        wrapper = found.module if getattr(found, "has_initialized", False) else found
        if "_modules" in vars(wrapper) and not set(modules).isdisjoint(wrapper.modules()):
            wrapper.register_forward_pre_hook(_refuse_training, prepend=True)


def _refuse_training(*_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "some weights were replaced after DDP wrapped them, so the ranks would train apart; wrap the model "
            "after quantize, dequantize, set_weights, or a load that changes their format"
        )


def _with_subclasses(kind: type) -> list[type]:
    subclasses: list[type] = kind.__subclasses__()
    return [kind, *(found for subclass in subclasses for found in _with_subclasses(subclass))]
