"""Counting each expert's tokens during backward.

Activation checkpointing runs a forward twice, and its reentrant form runs the first under `no_grad`. But backward
passes through once, in eager and compiled code alike, and inference never gets there. So that is where to count.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_hal.ops.op import LIBRARY
from moe_hal.tracing import is_exporting


def count_routes(ids: Tensor, num_experts: int) -> Tensor:
    """The int64 [..., E] counts of `ids` [..., N], which a router has made, and which so need no check."""
    places = ids.long() + 1  # Id -1 lands in a spare first column.
    return places.new_zeros(*ids.shape[:-1], num_experts + 1).scatter_add(-1, places, torch.ones_like(places))[..., 1:]


def count_in_backward(carrier: Tensor, ids: Tensor, load: Tensor) -> Tensor:
    """Gives a copy of `carrier`, and adds the counts of `ids` to `load` when that copy's gradient arrives."""
    if is_exporting():  # Nothing can read an exported program's load.
        return carrier
    count: Callable[..., Tensor] = _CountInBackward.apply
    return count(carrier, ids, load)


def _copy(carrier: Tensor, *_: Tensor) -> Tensor:
    return carrier.clone(memory_format=torch.contiguous_format)


def _copy_and_count(grad: Tensor, ids: Tensor, load: Tensor) -> Tensor:
    # Through `.data`, since other compiled forwards may hold `load` for a backward that only adds to it.
    load.data.add_(count_routes(ids.flatten(), len(load)))
    return _copy(grad)


def _define(schema: str, body: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_hal::{name}", _copy, lib=LIBRARY)
    op: Callable[..., Tensor] = getattr(torch.ops.moe_hal, name).default
    return op


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, ids: Tensor, load: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.load = load  # `save_for_backward` would refuse it once another forward's backward had added to it.
        return _copy(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # The gradient passes through the op, so a compiler cannot move the count into forward.
        return _count_now(grad, *ctx.saved_tensors, ctx.load), None, None


# Told of the write, older compilers refuse a backward once another forward's backward has added to `load`.
_WRITTEN = "(a!)" if torch.__version__ >= "2.13" else ""
_count_now = _define(f"count_now(Tensor carrier, Tensor ids, Tensor{_WRITTEN} load) -> Tensor", _copy_and_count)
# Stored programs hold this op. It passes `carrier` and its gradient through.
_define("count_in_backward(Tensor carrier, Tensor ids, Tensor load) -> Tensor", _copy)
torch.library.register_autograd("moe_hal::count_in_backward", lambda _, grad: (grad, None, None), lib=LIBRARY)
