"""Draws the first values of a weight, which ranks may have divided."""

from typing import Any

import torch
from torch import Tensor, nn


def draw(weight: Tensor, bound: float) -> None:
    """Uniformly. On a CPU, torch would give each rank's part of a DTensor the same numbers."""
    if hasattr(weight, "device_mesh") and weight.device.type == "cpu":
        draw_own_part(weight, bound)
    else:
        nn.init.uniform_(weight, -bound, bound)


@torch.no_grad()
def draw_own_part(weight: Any, bound: float) -> None:
    """Every rank draws all of a DTensor, one expert at a time, and keeps its own part.

    So ranks that were seeded alike get different experts, stay in step for the layers that follow, and get the same
    model however many they are.
    """
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset  # It is slow to import.

    part = weight.to_local()
    first, *corner = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)[1]
    own = tuple(slice(start, start + size) for start, size in zip(corner, part.shape[1:], strict=True))
    expert = part.new_empty(weight.shape[1:])
    for index in range(-first, len(weight) - first):
        expert.uniform_(-bound, bound)
        if 0 <= index < len(part):
            part[index] = expert[own]
