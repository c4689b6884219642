"""Counting each expert's tokens during backward.

Activation checkpointing runs a forward twice, and its reentrant form runs the first under `no_grad`. But backward
passes through once, in eager and compiled code alike, and inference never gets there. So that is where to count.
"""

from typing import Any

import torch
from torch import Tensor

from moe_hal.torch_ops.library import LIBRARY, Op


def count_routes(ids: Tensor, num_experts: int) -> Tensor:
    """The int64 [..., E] counts of `ids` [..., N], which a router has made, and which so need no check."""
    places = ids.long() + 1  # Id -1 lands in a spare first column.
    return places.new_zeros(*ids.shape[:-1], num_experts + 1).scatter_add(-1, places, torch.ones_like(places))[..., 1:]


def _copy(carrier: Tensor, *_: Tensor) -> Tensor:
    return carrier.clone(memory_format=torch.contiguous_format)


def _copy_and_count(grad: Tensor, ids: Tensor, load: Tensor) -> Tensor:
    # Neither the schema nor the version counter admits to this write. Compiled graphs of other forwards may hold
    # `load` for their own backward, and would refuse to run once it had changed. No graph reads its values.
    load.data.add_(count_routes(ids.flatten(), len(load)))
    return _copy(grad)


def _define(name: str, body: Op) -> Op:
    LIBRARY.define(f"{name}(Tensor carrier, Tensor ids, Tensor load) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_hal::{name}", _copy, lib=LIBRARY)
    op: Op = getattr(torch.ops.moe_hal, name).default
    return op


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _, ids, ctx.load = inputs
    ctx.save_for_backward(ids)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    # The gradient passes through the op, so a compiler can neither drop the count nor move it into forward.
    return _count_now(grad, *ctx.saved_tensors, ctx.load), None, None


_count_now = _define("count_now", _copy_and_count)
# Gives a copy of `carrier`, and adds the counts of `ids` to `load` when that copy's gradient arrives.
count_in_backward = _define("count_in_backward", _copy)
torch.library.register_autograd("moe_hal::count_in_backward", _backward, setup_context=_save, lib=LIBRARY)
