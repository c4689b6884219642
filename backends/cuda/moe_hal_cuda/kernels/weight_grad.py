"""The weight gradient. A program owns a tile of one expert's result and walks that expert's whole run of rows.

Backward also sums runs this way, with a `grad` of one column and up to one run for every row. Tensor cores would
waste all but one row of a tile on that, so it has a kernel of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_hal_cuda import tilings
from moe_hal_cuda.kernels.schedule import check_offsets
from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.kernels.tiles import banded_tile
from moe_hal_cuda.target import ALL_REGISTERS, MOST_ROWS, Target, ceil_div
from moe_hal_cuda.tilings import is_aligned

_SHORT_RUN = 4


def grouped_weight_grad(target: Target, grad: Tensor, rows: Tensor, offsets: Tensor, out: Tensor) -> object:
    (num_runs, height, width), num_rows = out.shape, rows.shape[0]
    if num_rows > MOST_ROWS:
        return NotImplemented
    check_offsets(target, offsets, num_rows)
    operands = strided(grad.mT), strided(rows), offsets, out
    if height == 1:
        depth, columns = (1, 1024) if num_rows <= _SHORT_RUN * num_runs else (16, 128)
        grid = (num_runs * ceil_div(width, columns),)
        target.launch(sum_runs_kernel, grid, *operands, width, COLUMNS=columns, DEPTH=depth)
        return None
    wide = rows.element_size() == 2 and is_aligned(grad) and is_aligned(rows)
    tiling = tilings.for_weight_grad(target.card, wide)
    target.launch(
        weight_grad_kernel,
        (num_runs * ceil_div(height, tiling.rows) * ceil_div(width, tiling.columns),),
        *(*operands, height, width),
        PRECISION=tilings.dot_precision(rows.dtype),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        **tiling.compiler_options() | ALL_REGISTERS,
    )
    return None


@triton.jit
def _run_of(offsets: tl.tensor, run: tl.tensor) -> tl.tuple:
    return tl.load(offsets + run - 1, run > 0, 0), tl.load(offsets + run)


@triton.jit(do_not_specialize=["offsets"])
def weight_grad_kernel(
    grad_transposed: Strided,
    rows: Strided,
    offsets: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // (down * across)
    row_tile, column_tile = banded_tile(tl.program_id(0) % (down * across), down, across)
    outputs, inputs = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    start, end = _run_of(offsets, expert)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(end - start, DEPTH)):
        terms = start.to(tl.int64) + step * DEPTH + tl.arange(0, DEPTH)
        real = terms < end
        left = tl.load(addresses(grad_transposed, outputs, terms), (outputs < height)[:, None] & real[None, :], 0.0)
        right = tl.load(addresses(rows, terms, inputs), real[:, None] & (inputs < width)[None, :], 0.0)
        total = tl.dot(left, right, total, PRECISION)
    places = (expert.to(tl.int64) * height + outputs)[:, None] * width + inputs[None, :]
    tl.store(out + places, total, (outputs < height)[:, None] & (inputs < width)[None, :])


@triton.jit(do_not_specialize=["offsets"])
def sum_runs_kernel(
    weights: Strided,
    rows: Strided,
    offsets: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    run = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    start, end = _run_of(offsets, run)

    total = tl.zeros((DEPTH, COLUMNS), tl.float32)
    for step in range(tl.cdiv(end - start, DEPTH)):
        terms = start.to(tl.int64) + step * DEPTH + tl.arange(0, DEPTH)
        weight = tl.load(weights.data + terms * weights.column_stride, terms < end, 0.0).to(tl.float32)
        inside = (terms < end)[:, None] & (columns < width)[None, :]
        total += weight[:, None] * tl.load(addresses(rows, terms, columns), inside, 0.0).to(tl.float32)
    tl.store(out + run.to(tl.int64) * width + columns, tl.sum(total, 0), columns < width)
