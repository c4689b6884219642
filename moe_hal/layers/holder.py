"""What whole and sharded experts have in common: weights that may leave their float form and come back to it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from moe_hal.weights.stored import StoredWeight

_Self = TypeVar("_Self", bound="WeightHolder")


class WeightHolder(nn.Module):
    """Remembers the type, through casts too, and the trainability that a quantised weight would have as a parameter."""

    w13: nn.Parameter | StoredWeight

    def __init__(self, like: "WeightHolder | None" = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._float_type: torch.dtype = (dtype or torch.get_default_dtype()) if like is None else like._dtype()
        self._trainable: dict[str, bool] = {"w13": True, "w2": True} if like is None else dict(like._trainable)

    def _dtype(self) -> torch.dtype:
        return next((parameter.dtype for parameter in self.parameters(recurse=False)), self._float_type)

    def _remember(self, name: str) -> None:
        """Call it before replacing the weight of that name."""
        if isinstance(current := getattr(self, name), Tensor):
            self._float_type, self._trainable[name] = current.dtype, current.requires_grad

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        self._float_type = fn(torch.empty(0, dtype=self._dtype(), device=self.w13.device)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self
