"""Tensors as kernel arguments. Triton specialises each member of a tuple as it would a plain argument."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Strided(NamedTuple):
    """A matrix. `data` is a tensor on the host and a pointer in a kernel."""

    data: Any
    row_stride: Any
    column_stride: Any


class Stack(NamedTuple):
    """A matrix for each expert."""

    data: Any
    expert_stride: Any
    row_stride: Any
    column_stride: Any


def strided(matrix: Tensor) -> Strided:
    return Strided(matrix, *matrix.stride())


def stack(matrices: Tensor) -> Stack:
    return Stack(matrices, *matrices.stride())


@triton.jit
def addresses(matrix: Strided, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The [rows, columns] pointers."""
    starts = matrix.data + rows.to(tl.int64) * matrix.row_stride
    return starts[:, None] + (columns.to(tl.int64) * matrix.column_stride)[None, :]


@triton.jit
def addresses_in(matrices: Stack, expert: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The [rows, columns] pointers into one expert's matrix."""
    starts = matrices.data + expert.to(tl.int64) * matrices.expert_stride + rows.to(tl.int64) * matrices.row_stride
    return starts[:, None] + (columns.to(tl.int64) * matrices.column_stride)[None, :]
