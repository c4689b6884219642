"""The sums of one tile, over some steps of the depth.

In floats, dense weights are the right operand, which tensor cores read from shared memory. Quantised ones are decoded
in registers, so they go left. In FP8 both operands are codes. Each step is then one group of 128, whose sum joins the
total times its scales, in fp32. That also spares the total the short accumulator that Hopper has for FP8.

A tile of gate and up takes half of its weights from each, and is one sum. With two, ptxas would serialise the
multiplies of a persistent program.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_hal_cuda.kernels.formats import Scales, load_decoded, scale_places
from moe_hal_cuda.kernels.rounding import round_group
from moe_hal_cuda.kernels.strided import addresses, addresses_in

# A scale for a whole row of weights is applied at the end. Until then sums are this much smaller, and cannot overflow.
_HEADROOM = tl.constexpr(2.0**23)


class Inputs(NamedTuple):
    """What the sums need besides the rows and the weights, which may be TMA descriptors and so cannot be members.

    Attributes:
        order: If given, row r of the GEMM is row `order[r] // top_k` of the input.
        row_scale: The input's scales, if it is already rounded.
        scales: A quantised weight's `Scales`.
        width: The columns of the sums, or of each half of them.
    """

    order: Any
    top_k: Any
    row_scale: Any
    scales: Any
    width: Any
    depth: Any
    last: None = None


class Tile(NamedTuple):
    """A tile of results: an entry of the schedule, and which tile of columns."""

    expert: Any
    start: Any
    end: Any
    column_tile: Any


@triton.jit
def rows_of(tile: Tile, V: tl.constexpr) -> tl.tuple:
    """The tile's rows, and which of them lie in its run."""
    rows = tile.start + tl.arange(0, V.rows)
    return rows.to(tl.int64), rows < tile.end


@triton.jit
def columns_of(tile: Tile, width: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The tile's columns, and which of them are its own to store. With halves, `width` is that of one."""
    places = tl.arange(0, V.columns)
    columns = _first_column(tile, V) + (places % (V.columns // 2) if V.halves else places)
    inside = columns < width
    if V.halves:
        columns += places // (V.columns // 2) * width
    return columns, inside


@triton.jit
def sum_tile(
    x: tl.tuple,
    weight: tl.tuple,
    inputs: Inputs,
    tile: Tile,
    first_step: tl.tensor,
    end_step: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """The fp32 [rows, columns] sums."""
    ROWS: tl.constexpr = V.rows
    COLUMNS: tl.constexpr = V.columns
    rows, real = rows_of(tile, V)
    sources = rows if inputs.order is None else tl.load(inputs.order + rows, real, 0) // inputs.top_k
    columns, _ = columns_of(tile, inputs.width, V)
    total = tl.zeros((COLUMNS, ROWS) if V.weights_go_left else (ROWS, COLUMNS), tl.float32)
    for step in range(first_step, end_step):
        first = step * V.depth
        left = _load_rows(x, tile.start, sources, real, first, inputs.depth, V)
        if V.multiplies_fp8:
            if inputs.row_scale is None:
                codes, row_scale = round_group(left)
            else:
                places = sources.to(tl.int64) * tl.cdiv(inputs.depth, V.depth) + step
                codes, row_scale = left, tl.load(inputs.row_scale + places, real, 0.0)
            factors = _factors(row_scale, inputs.scales, tile, columns, first, V)
            weights = _load_weights(weight, inputs, tile, columns, first, V)
            if V.weights_go_left:
                total += tl.dot(tl.trans(weights), tl.trans(codes)) * tl.trans(factors)
            else:
                total += tl.dot(codes, weights) * factors
        elif V.format == "dense":
            total = tl.dot(left, _load_weights(weight, inputs, tile, columns, first, V), total, V.precision)
        else:
            decoded = _decode_weights(weight, inputs.scales, tile, columns, first, V)
            total = tl.dot(decoded.to(left.dtype), tl.trans(left), total, V.precision)
    if V.weights_go_left:
        total = tl.trans(total)
    if V.multiplies_fp8 and V.scale_columns == 0:
        total *= (_load_scales(inputs.scales, tile.expert, columns, columns, V) * _HEADROOM)[None, :]
    return total


@triton.jit
def _load_rows(
    x: tl.tuple,
    start: tl.tensor,
    sources: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    depth: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    if V.rows_by_tma:
        # This reads on into the next expert's rows, whose results are never stored.
        left = x.load([start, first])
    else:
        terms = first + tl.arange(0, V.depth)
        left = tl.load(addresses(x, sources, terms), real[:, None] & (terms < depth)[None, :], 0.0)
    return left


@triton.jit
def _first_column(tile: Tile, V: tl.constexpr) -> tl.tensor:
    return tile.column_tile * (V.columns // 2 if V.halves else V.columns)


@triton.jit
def _load_weights(
    weight: tl.tuple, inputs: Inputs, tile: Tile, columns: tl.tensor, first: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """[depth, columns] dense weights or FP8 codes, with zeros outside the expert's matrix."""
    COLUMNS: tl.constexpr = V.columns
    DEPTH: tl.constexpr = V.depth
    if V.weights_by == "tma":
        box = weight.load([tile.expert, 0, _first_column(tile, V), first])
        weights = tl.trans(tl.reshape(box, (COLUMNS, DEPTH)))
    elif V.weights_by == "tma_transposed":
        weights = tl.reshape(weight.load([tile.expert, first, _first_column(tile, V)]), (DEPTH, COLUMNS))
    else:
        terms = first + tl.arange(0, DEPTH)
        inside = (terms < inputs.depth)[:, None] & columns_of(tile, inputs.width, V)[1][None, :]
        weights = tl.load(addresses_in(weight, tile.expert, terms, columns), inside, 0.0)
    return weights


@triton.jit
def _decode_weights(
    weight: tl.tuple, scales: Scales, tile: Tile, columns: tl.tensor, first: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """[columns, depth] values in fp32."""
    if V.untransposed:
        terms = first + tl.arange(0, V.depth)
        decoded = tl.trans(
            load_decoded(weight, scales, tile.expert, terms, first, _first_column(tile, V), V.columns, V)
        )
    else:
        decoded = load_decoded(weight, scales, tile.expert, columns, _first_column(tile, V), first, V.depth, V)
    return decoded


@triton.jit
def _factors(
    row_scale: tl.tensor, scales: Scales, tile: Tile, columns: tl.tensor, first: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """What a step's [rows, columns] sums of codes are multiplied by. Where columns agree, a multiply each is saved."""
    if V.scale_columns == 0:
        factors = (row_scale * (1 / _HEADROOM))[:, None]
    elif V.one_scale_a_tile:
        column = _first_column(tile, V)
        factors = (row_scale * _load_scales(scales, tile.expert, column, first, V))[:, None]
        if V.halves:
            for_up = row_scale * _load_scales(scales, tile.expert, column + scales.rows // 2, first, V)
            factors = tl.where((tl.arange(0, V.columns) < V.columns // 2)[None, :], factors, for_up[:, None])
    else:
        factors = row_scale[:, None] * _load_scales(scales, tile.expert, columns, first, V)[None, :]
    return factors


@triton.jit
def _load_scales(scales: Scales, expert: tl.tensor, rows: tl.tensor, term: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(scale_places(scales, scales.scale, expert, rows, term, V), rows < scales.rows, 0.0).to(tl.float32)
