"""An activation that is a callable, and so cannot be fused."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class CustomGate(nn.Module):
    """Maps the first GEMM's result [N, 2I], gate first, to [N, I].

    `function` either does all of that, as `nn.GLU()` does, or keeps its input's shape, and then gives f(gate) · up.
    One call on zeros tells which.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], width: int, like: Tensor) -> None:
        super().__init__()
        self.function = function
        with torch.no_grad():
            found = function(like.new_zeros(2, 2 * width))
        if not isinstance(found, Tensor) or found.shape not in ((2, width), (2, 2 * width)):
            raise ValueError(
                f"an activation must keep the shape of [N, {2 * width}] or halve its width, but for N=2 it gave "
                f"{list(found.shape) if isinstance(found, Tensor) else type(found).__name__}"
            )
        self.elementwise = found.shape[1] != width

    def forward(self, projected: Tensor) -> Tensor:
        if not self.elementwise:
            return self.function(projected)
        gate, up = projected.chunk(2, dim=1)
        # A copy, since the function may work in place.
        return self.function(gate.clone()) * up
