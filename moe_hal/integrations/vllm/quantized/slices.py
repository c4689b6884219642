"""Cuts and joins single quantised matrices wherever vLLM cuts and joins their floats. Every value stays the same."""

import dataclasses
from collections.abc import Hashable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.casts import float8_as_bytes
from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.formats import INTEGER_GROUP_SIZES, QuantizedWeight

# With fewer columns to a scale, a matrix would be little smaller than its floats.
_NARROWEST_GROUP = 16


def select(matrix: QuantizedWeight, rows: Tensor, columns: range) -> QuantizedWeight:
    """A copy of these rows and this run of columns, in which each row has its own scales.

    Raises:
        NoExactFormError: The run parts the matrix's groups in a way that its format cannot hold.
    """
    operand = matrix.operand()
    assert operand.scale is not None
    group, run = _group_size(matrix, columns), matrix.shape[1] // operand.parts
    row_blocks = rows // run * (operand.scale.shape[1] // operand.parts) + rows % run // operand.block_rows
    column_blocks = torch.arange(columns.start, columns.stop, group) // operand.block_columns

    def grid(tensor: Tensor) -> Tensor:
        return float8_as_bytes(tensor)[:, row_blocks][..., column_blocks].contiguous()

    first, last = columns.start // matrix.packing, columns.stop // matrix.packing
    codes = operand.data.view(torch.uint8)[:, rows, first:last].contiguous()
    extra = operand.zeros
    if extra is not None:
        extra = grid(extra) if operand.factor is None else _one_factor(extra, rows, matrix.shape[1])
    blocks = (1, group, 1) if group < len(columns) else (0, 0, 1)
    return type(matrix).from_parts(codes, grid(operand.scale), extra, blocks)


def join_rows(parts: Sequence[AnyWeight]) -> list[AnyWeight]:
    """As few matrices as hold these, in order. Each is floats or comes from `select`."""
    return [_joined(list(alike)) for _, alike in groupby(parts, _form)]


def _group_size(matrix: QuantizedWeight, columns: range) -> int:
    """The widest that the format allows and that keeps each new group inside an old one."""
    block, width = matrix.operand().block_columns, len(columns)
    sizes = [width, *(size for size in (block, *INTEGER_GROUP_SIZES[::-1], _NARROWEST_GROUP) if size < width)]
    for size in sizes:
        firsts = range(columns.start, columns.stop, size)
        nested = all(first // block == (min(first + size, columns.stop) - 1) // block for first in firsts)
        wide = size == width or size >= _NARROWEST_GROUP
        if nested and wide and columns.start % matrix.packing == 0 and _allows(matrix, size, width):
            return size
    raise NoExactFormError(
        f"{matrix.format} in groups of {block} cannot be cut to columns {columns.start} to {columns.stop}"
    )


def _allows(matrix: QuantizedWeight, size: int, width: int) -> bool:
    try:
        return matrix.check_group_size(size, width) == size
    except ValueError:
        return False


def _one_factor(factor: Tensor, rows: Tensor, height: int) -> Tensor:
    factors: Tensor = factor.flatten()[rows * factor.numel() // height].unique()
    if len(factors) != 1:
        raise NoExactFormError("its rows have different NVFP4 factors")
    return factors


def _form(part: AnyWeight) -> Hashable:
    if isinstance(part, Tensor):
        return part.dtype
    factor = part.operand().factor
    grids = tuple((name, tensor.dtype, tensor.shape[2:]) for name, tensor in part.tensors().items())
    return part.format, part.blocks, grids, None if factor is None else factor.item()


def _joined(parts: list[AnyWeight]) -> AnyWeight:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    by_row = [name for name in first.tensors() if name != "factor"]
    return dataclasses.replace(
        first, **{name: torch.cat([getattr(part, name) for part in parts], 1) for name in by_row}
    )
