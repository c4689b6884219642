"""An activation that is a callable, and so cannot be fused."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn


class CustomGate(nn.Module):
    """Maps the first GEMM's result [N, 2I], gate first, to [N, I].

    `function` either does all of that, as `nn.GLU()` does, or keeps the shape of [N, I], and then gives f(gate) · up.
    A trial on a copy tells which. A module with state is copied to the type and device of `like`.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], width: int, like: Tensor) -> None:
        super().__init__()
        if isinstance(function, nn.Module) and function.state_dict():
            function = copy.deepcopy(function).to(like.device, like.dtype)
        self.function = function
        outcomes = [_trial(function, like.new_ones(2, columns)) for columns in (2 * width, width)]
        if [2, width] not in outcomes:
            raise ValueError(
                f"an activation must map [N, {2 * width}] or [N, {width}] to [N, {width}], but for N=2 it gave "
                f"{outcomes[0]} and {outcomes[1]}"
            )
        self.elementwise = outcomes[0] != [2, width]

    def forward(self, projected: Tensor) -> Tensor:
        if not self.elementwise:
            return self.function(projected)
        gate, up = projected.chunk(2, dim=1)
        # A copy, since the function may work in place.
        return self.function(gate.clone()) * up


@torch.no_grad()
def _trial(function: Callable[[Tensor], Tensor], rows: Tensor) -> object:
    """The shape of the result, or what came in its place."""
    try:
        found = (copy.deepcopy(function) if isinstance(function, nn.Module) else function)(rows)
    except (RuntimeError, ValueError, IndexError) as error:
        return repr(error)
    return list(found.shape) if isinstance(found, Tensor) else type(found).__name__
