"""Torch's functional collectives, with the gradients that make the ranks together act as one process.

Torch's own all-reduce sums in backward too, which multiplies by the number of ranks when each holds the whole loss.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moe_hal.layers.ranks import sum_over_ranks

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Ranks(NamedTuple):
    """The ranks that share one copy of the experts. The group goes by name, which modules can copy and graphs hold."""

    group: str
    size: int
    rank: int

    @staticmethod
    def of(mesh: DeviceMesh) -> "Ranks":
        group = mesh.get_group(mesh.ndim - 1)
        return Ranks(group.group_name, group.size(), group.rank())

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled module holds one rank's share, so only a rank in the same place may open it."""
        return _rejoin, tuple(self)


def _rejoin(name: Any, size: int, rank: int) -> Ranks:
    with suppress(RuntimeError):  # This process has no such group.
        group = torch._C._distributed_c10d._resolve_process_group(name)
        if (group.size(), group.rank()) == (size, rank):
            return Ranks(name, size, rank)
    raise ValueError(
        f"this pickle holds only the experts of rank {rank} of {size}, and this process is not in that place; "
        "to move a sharded model, save its state_dict with torch.distributed.checkpoint"
    )


def signature(x: Tensor, weights: Tensor) -> int:
    """What decides a layer's collectives. Were it to differ between ranks, they would hang or swap garbage."""
    dtype = _FLOAT_TYPES.index(x.dtype)
    return 8 * dtype + (4 + 2 * x.requires_grad + weights.requires_grad if torch.is_grad_enabled() else 0)


def gather_from_ranks(tensor: Tensor, group: str, size: int) -> Tensor:
    """Every rank's tensor, stacked."""
    collectives = torch.ops._c10d_functional
    result: Tensor = collectives.wait_tensor(collectives.all_gather_into_tensor(tensor[None], size, group))
    return result


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    """Sends the next `sent[r]` rows to each rank r, and gives the `received[r]` rows from each."""
    return apply(_AllToAll, rows, sent, received, group)


def sum_parts(part: Tensor, group: str) -> Tensor:
    """The sum of the ranks' parts. All go on alike with it, so each already has its whole gradient."""
    return apply(_SumParts, part, group) if _is_tracked(part) else sum_over_ranks(part, (group,))


def used_in_parts(whole: Tensor, group: str) -> Tensor:
    """Marks a tensor that is the same on all ranks as an input to their parts, so that its gradients are summed."""
    return used_by_copies(whole, (group,), 1.0)


def used_by_copies(tensor: Tensor, groups: tuple[str, ...], scale: float) -> Tensor:
    """The same tensor, whose gradient is multiplied by `scale` and summed over each of these groups."""
    return apply(_UsedByCopies, tensor, groups, scale) if _is_tracked(tensor) else tensor


def apply(function: Any, *arguments: object) -> Tensor:
    """`Function.apply`, which has no annotations."""
    result: Tensor = function.apply(*arguments)
    return result


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    result: Tensor = collectives.wait_tensor(collectives.all_to_all_single(rows.contiguous(), received, sent, group))
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, group
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, ctx.received, ctx.sent, ctx.group), None, None, None


class _SumParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: str) -> Tensor:
        return sum_over_ranks(part, (group,))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _UsedByCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: tuple[str, ...], scale: float) -> Tensor:
        ctx.groups, ctx.scale = groups, scale
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_over_ranks(grad if ctx.scale == 1 else grad * ctx.scale, ctx.groups), None, None
