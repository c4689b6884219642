"""The one collective that layers need of their own."""

import torch
from torch import Tensor


def sum_over_ranks(tensor: Tensor, groups: tuple[str, ...]) -> Tensor:
    """The sum over each of these process groups in turn, which go by name. It leaves `tensor` as it is."""
    collectives = torch.ops._c10d_functional
    for group in groups:
        tensor = collectives.wait_tensor(collectives.all_reduce(tensor.contiguous(), "sum", group))
    return tensor
