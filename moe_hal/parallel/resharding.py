"""Moves a tensor between the way a rank holds it and the way a `state_dict` does: a DTensor cut between experts.

That one form serves every plan, and has the shape of the unsharded layer's tensor, so a checkpoint fits them all.
"""

import math

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from moe_hal.parallel.collectives import Ranks, all_to_all
from moe_hal.parallel.cuts import Cut, chunk_sizes


def as_dtensor(part: Tensor, mesh: DeviceMesh, dim: int, length: int) -> DTensor:
    """`part` is this rank's chunk of a dimension of this `length`."""
    whole = torch.empty(*part.shape[:dim], length, *part.shape[dim + 1 :], device="meta")
    return DTensor.from_local(part, mesh, _placements(mesh, dim), shape=whole.shape, stride=whole.stride())


def to_saved(part: Tensor, cut: Cut, mesh: DeviceMesh) -> DTensor:
    """It shares the memory of whole experts. Slices of the width are exchanged, so every rank must call."""
    if cut.dim == 0:
        return as_dtensor(part, mesh, 0, sum(cut.sizes))
    ranks = Ranks.of(mesh)
    experts = chunk_sizes(len(part), ranks.size)
    shapes = [cut.resized((experts[ranks.rank], *part.shape[1:]), rank) for rank in range(ranks.size)]
    return as_dtensor(cut.join(_exchange(list(part.split(experts)), shapes, ranks)), mesh, 0, len(part))


def from_saved(saved: Tensor, cut: Cut, mesh: DeviceMesh) -> Tensor:
    """This rank's part of a DTensor, or of a whole tensor."""
    ranks = Ranks.of(mesh)
    if not isinstance(saved, DTensor):
        return cut.part(saved, ranks.rank)
    # A share from a file has the mesh of the process that wrote it.
    saved = DTensor.from_local(saved.to_local(), mesh, saved.placements, shape=saved.shape, stride=saved.stride())
    mine = saved.redistribute(mesh, _placements(mesh, 0)).to_local()
    if cut.dim == 0:
        return mine
    shapes = [cut.resized((count, *mine.shape[1:]), ranks.rank) for count in chunk_sizes(len(saved), ranks.size)]
    return torch.cat(_exchange([cut.part(mine, rank) for rank in range(ranks.size)], shapes, ranks))


def _placements(mesh: DeviceMesh, dim: int) -> list[Placement]:
    return [*[Replicate()] * (mesh.ndim - 1), Shard(dim)]


def _exchange(parts: list[Tensor], shapes: list[tuple[int, ...]], ranks: Ranks) -> list[Tensor]:
    """Sends `parts[r]` to each rank r, and gives the tensor of `shapes[r]` from each."""
    sent, received = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
    flat = all_to_all(torch.cat([part.flatten() for part in parts]), sent, received, ranks.group)
    return [piece.view(shape) for piece, shape in zip(flat.split(received), shapes, strict=True)]
