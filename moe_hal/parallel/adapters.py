"""Adapters on sharded experts. They are small, so they stay whole on every rank, and each rank uses its part."""

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from moe_hal.parallel.shares import experts_in


@torch.no_grad()
def start_alike(model: nn.Module, parameters: list[nn.Parameter]) -> None:
    """Gives every rank the first one's values of these new parameters, which each has drawn for itself."""
    whole = [parameter for parameter in parameters if not (parameter.is_meta or isinstance(parameter, DTensor))]
    for mesh in dict.fromkeys(experts.mesh for experts in experts_in(model)):
        for group in mesh.get_all_groups():
            for parameter in whole:
                distributed.broadcast(parameter.detach(), distributed.get_global_rank(group, 0), group)
