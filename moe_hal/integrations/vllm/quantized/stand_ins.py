"""A tensor that passes for a quantised matrix's floats, and remembers which rows and columns it was cut from."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from moe_hal.weights.formats import QuantizedWeight

_aten = torch.ops.aten
# Ops that only move elements about, and what does the same to their coordinates whatever their strides are.
_MOVES: dict[Any, Any] = {
    **{op: op for op in (_aten.slice, _aten.select, _aten.split, _aten.split_with_sizes, _aten.unbind, _aten.expand)},
    **{op: op for op in (_aten.t, _aten.transpose, _aten.permute, _aten.squeeze, _aten.unsqueeze)},
    **{op: op for op in (_aten.alias, _aten.detach, _aten.index, _aten.index_select)},
    **dict.fromkeys((_aten.view, _aten._unsafe_view), _aten.reshape),
    _aten.clone: lambda coordinates, **_: coordinates,
}


class StandIn(Tensor):
    """It takes no memory while it is only cut and rearranged. Any other op works on its values.

    Attributes:
        matrix: With one expert.
        source: The matrix's name in the checkpoint.
        rows, columns: In this tensor's shape, where each element lies in the matrix.
    """

    matrix: QuantizedWeight
    source: str
    rows: Tensor
    columns: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, matrix: QuantizedWeight, source: str, dtype: torch.dtype) -> "StandIn":
        rows, columns = torch.meshgrid([torch.arange(size) for size in matrix.shape[1:]], indexing="ij")
        return cls._at(rows, columns, matrix, source, dtype)

    @classmethod
    def _at(cls, rows: Tensor, columns: Tensor, matrix: QuantizedWeight, source: str, dtype: torch.dtype) -> "StandIn":
        made = cls._make_wrapper_subclass(cls, rows.shape, dtype=dtype, device=matrix.device)
        made.matrix, made.source, made.rows, made.columns = matrix, source, rows, columns
        return made

    def block(self) -> tuple[Tensor, range] | None:
        """Its rows and its run of columns, if it is such a part of the matrix."""
        if self.ndim != 2 or not self.numel() or _varies(self.rows, 1) or _varies(self.columns, 0):
            return None
        first = int(self.columns[0, 0])
        run = range(first, first + self.shape[1])
        return (self.rows[:, 0], run) if self.columns[0].tolist() == list(run) else None

    def floats(self, dtype: torch.dtype | None = None) -> Tensor:
        values = self.matrix.dequantize(dtype or self.dtype)[0]
        if block := self.block():
            return values[block[0], block[1].start : block[1].stop]
        return values[self.rows, self.columns].contiguous()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        if isinstance(first, cls) and func._schema.is_mutable:
            raise ValueError(f"cannot load {first.source}: this model's loader changes it in place, which needs floats")
        move = None if func is _aten.view.dtype else _MOVES.get(func.overloadpacket)
        if move is None or not isinstance(first, cls):
            args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs))
            return func(*args, **kwargs)
        moved = (move(coordinates, *args[1:], **kwargs) for coordinates in (first.rows, first.columns))
        return tree_map(lambda rows, columns: cls._at(rows, columns, first.matrix, first.source, first.dtype), *moved)


def _varies(coordinates: Tensor, axis: int) -> bool:
    return coordinates.stride(axis) != 0 and bool((coordinates != coordinates.narrow(axis, 0, 1)).any())
