"""The grouped GEMM. One kernel serves `grouped_gemm` and both GEMMs of the fused experts.

A program takes one tile of rows from the schedule, and one tile of columns. It can gather its rows as it reads them,
and apply the activation to its sums. Gate and up are two sums over the same rows, or if they are interleaved, one sum
that is split afterwards.

Dense weights are the right operand, which tensor cores read from shared memory; in prefill, TMA puts them there.
Only the left operand may come from registers, so for quantised weights the product is transposed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_hal.backend import Activation, Weight
from moe_hal_cuda import tilings
from moe_hal_cuda.kernels import formats
from moe_hal_cuda.kernels.activations import Settings, curve, gated, settings_of
from moe_hal_cuda.kernels.formats import load_decoded
from moe_hal_cuda.kernels.schedule import Schedule, read_entry, schedule_runs
from moe_hal_cuda.kernels.strided import Strided, addresses, addresses_in, stack, strided
from moe_hal_cuda.target import MOST_ROWS, Target, ceil_div
from moe_hal_cuda.tilings import Tiling, is_aligned

# Programs sweep the columns for this many row tiles at a time, so that those running together share both operands
# through L2.
_BAND = tl.constexpr(8)
_SHORTEST_WIDE_SCALE_RUN = 32


class FirstLayer(NamedTuple):
    """What the experts' first GEMM adds: row r is token `order[r] // top_k`, and the result is activated."""

    order: Tensor
    top_k: int
    activation: Activation
    preactivation: Tensor | None


def grouped_gemm(
    target: Target, rows: Tensor, weight: Weight, offsets: Tensor, bias: Tensor | None, untransposed: bool, out: Tensor
) -> object:
    if rows.shape[0] > MOST_ROWS:
        return NotImplemented
    if untransposed and weight.format == "dense":
        weight, untransposed = Weight("dense", weight.data.mT), False
    schedule = schedule_runs(target, offsets, rows.shape[0])
    multiply(target, rows, weight, bias, schedule, out, zero_tail=True, untransposed=untransposed)
    return None


def multiply(
    target: Target,
    rows: Tensor,
    weight: Weight,
    bias: Tensor | None,
    schedule: Schedule,
    out: Tensor,
    *,
    zero_tail: bool,
    untransposed: bool = False,
    first_layer: FirstLayer | None = None,
) -> None:
    """Writes the scheduled rows of `out`. Those past the last run are zeros with `zero_tail`, or else left alone."""
    order, top_k, activation, preactivation = first_layer or (None, 1, None, None)
    halves = activation is not None and activation.gated and not activation.interleaved
    interleaved = activation is not None and activation.interleaved
    dense, wide = weight.format == "dense", _reads_wide(rows, weight, out)
    # An fp32 result, or a kept pre-activation, takes a second tile's registers on its way out.
    bulky = dense and wide and (out.element_size() == 4 or preactivation is not None)
    tiling = tilings.choose(target.card, schedule.rows, wide, not dense, 2 if halves or bulky else 1)
    by_tma = dense and wide and schedule.rows == tilings.PREFILL_ROWS and target.card.multiplies_from_shared

    operand, form = _dense_operand(weight.data, tiling, by_tma) if dense else (formats.quantized(weight), weight.format)
    rows_by_tma = by_tma and order is None and rows.is_contiguous()
    column_tiles = ceil_div(out.shape[1] * (2 if interleaved else 1), tiling.columns)
    target.launch(
        gemm_kernel,
        (schedule.capacity * column_tiles,),
        TensorDescriptor.from_tensor(rows, [tiling.rows, tiling.depth]) if rows_by_tma else strided(rows),
        *(order, top_k, operand, None if bias is None else strided(bias), out, preactivation),
        *(schedule.entries, schedule.capacity, column_tiles, out.shape[1], rows.shape[1], int(zero_tail)),
        None if activation is None else settings_of(activation),
        ROWS_BY_TMA=rows_by_tma,
        FORM=form,
        UNTRANSPOSED=untransposed,
        SCALE_COLUMNS=0 if dense else formats.scale_columns(weight),
        SCALE_RUN=0 if dense else formats.scale_run(weight, tiling.columns if untransposed else tiling.depth),
        CONVERTS_FP8=target.card.converts_fp8,
        KIND="none" if activation is None else activation.kind,
        HALVES=halves,
        INTERLEAVED=interleaved,
        PRECISION=tilings.dot_precision(rows.dtype),
        **tiling.launch_options(),
    )


def _reads_wide(rows: Tensor, weight: Weight, out: Tensor) -> bool:
    if rows.element_size() != 2 or not is_aligned(rows) or not is_aligned(out):
        return False
    if weight.format == "dense":
        return is_aligned(weight.data) or is_aligned(weight.data, 1)
    return is_aligned(weight.data) and formats.scale_columns(weight) % _SHORTEST_WIDE_SCALE_RUN == 0


def _dense_operand(matrices: Tensor, tiling: Tiling, by_tma: bool) -> tuple[Any, str]:
    """The weights as a kernel argument, and the name of its form."""
    if by_tma and matrices.is_contiguous():
        return _descriptor(matrices, tiling.columns, tiling.depth), "tma"
    if by_tma and matrices.mT.is_contiguous():
        return _descriptor(matrices.mT, tiling.depth, tiling.columns), "tma_transposed"
    return stack(matrices.mT), "strided"


def _descriptor(matrices: Tensor, *tile: int) -> Any:
    """For contiguous matrices. torch may give a lone expert any stride, and the driver is stricter."""
    _, rows, columns = matrices.shape
    return TensorDescriptor(matrices, matrices.shape, (rows * columns, columns, 1), [1, *tile])


@triton.jit(do_not_specialize=["top_k", "row_tiles", "column_tiles", "zero_tail"])
def gemm_kernel(
    x: tl.tuple,
    order: tl.tensor,
    top_k: tl.tensor,
    weight: tl.tuple,
    bias: Strided,
    out: tl.tensor,
    preactivation: tl.tensor,
    entries: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    zero_tail: tl.tensor,
    settings: Settings,
    ROWS_BY_TMA: tl.constexpr,
    FORM: tl.constexpr,
    UNTRANSPOSED: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    CONVERTS_FP8: tl.constexpr,
    KIND: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    DENSE: tl.constexpr = SCALE_RUN == 0
    row_tile, column_tile = banded_tile(tl.program_id(0), row_tiles, column_tiles)
    expert, start, end = read_entry(entries, row_tile)
    if (start >= end) | ((expert < 0) & (zero_tail == 0)):
        return
    rows = start.to(tl.int64) + tl.arange(0, ROWS)
    real = rows < end
    sources = rows if order is None else tl.load(order + rows, real, 0) // top_k
    first_column = column_tile * COLUMNS
    projected = 2 * width if HALVES or INTERLEAVED else width

    total = tl.zeros((ROWS, COLUMNS) if DENSE else (COLUMNS, ROWS), tl.float32)
    up = tl.zeros_like(total)
    for step in range(tl.where(expert < 0, 0, tl.cdiv(depth, DEPTH))):
        first = step * DEPTH
        terms = first + tl.arange(0, DEPTH)
        if ROWS_BY_TMA:
            # This reads on into the next expert's rows, whose results are never stored.
            left = x.load([start, first])
        else:
            left = tl.load(addresses(x, sources, terms), real[:, None] & (terms < depth)[None, :], 0.0)
        for half in tl.static_range(2 if HALVES else 1):
            column = first_column + half * width
            so_far = up if half == 1 else total
            if DENSE:
                right = _load_dense(weight, expert, first, column, depth, projected, FORM, DEPTH, COLUMNS)
                so_far = tl.dot(left, right, so_far, PRECISION)
            else:
                if UNTRANSPOSED:
                    decoded = load_decoded(
                        weight, expert, terms, column, COLUMNS, FORM, SCALE_COLUMNS, SCALE_RUN, CONVERTS_FP8
                    )
                    decoded = tl.trans(decoded.to(left.dtype))
                else:
                    weight_rows = column + tl.arange(0, COLUMNS)
                    decoded = load_decoded(
                        weight, expert, weight_rows, first, DEPTH, FORM, SCALE_COLUMNS, SCALE_RUN, CONVERTS_FP8
                    ).to(left.dtype)
                so_far = tl.dot(decoded, tl.trans(left), so_far, PRECISION)
            if half == 1:
                up = so_far
            else:
                total = so_far
    if not DENSE:
        total, up = tl.trans(total), tl.trans(up)

    columns = first_column + tl.arange(0, COLUMNS)
    inside = columns < (width if HALVES else projected)
    total = _with_bias(total, bias, expert, columns, inside)
    outputs = columns
    if HALVES:
        up = _with_bias(up, bias, expert, width + columns, inside)
        result = gated(total, up, settings, KIND)
    elif INTERLEAVED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        result = gated(gate, up, settings, KIND)
        outputs = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    elif KIND != "none":
        result = curve(total, settings, KIND)[0]
    else:
        result = total
    # Rounding everything before the first store halves the registers that the stores have to work around.
    result, total, up = result.to(out.dtype.element_ty), total.to(out.dtype.element_ty), up.to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * width + outputs[None, :], result, real[:, None] & (outputs < width)[None, :])
    if preactivation is not None:
        kept = preactivation + rows[:, None] * projected + columns[None, :]
        tl.store(kept, total, real[:, None] & inside[None, :])
        if HALVES:
            tl.store(kept + width, up, real[:, None] & inside[None, :])


@triton.jit
def banded_tile(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    top = index // (column_tiles * _BAND) * _BAND
    height = tl.minimum(row_tiles - top, _BAND)
    in_band = index % (column_tiles * _BAND)
    return top + in_band % height, in_band // height


@triton.jit
def _load_dense(
    weight: tl.tuple,
    expert: tl.tensor,
    first_term: tl.tensor,
    first_column: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, COLUMNS] weights, with zeros outside the expert's matrix."""
    if FORM == "tma":
        tile = tl.trans(tl.reshape(weight.load([expert, first_column, first_term]), (COLUMNS, DEPTH)))
    elif FORM == "tma_transposed":
        tile = tl.reshape(weight.load([expert, first_term, first_column]), (DEPTH, COLUMNS))
    else:
        tl.static_assert(FORM == "strided", "no reader for this form of dense weights")
        terms, columns = first_term + tl.arange(0, DEPTH), first_column + tl.arange(0, COLUMNS)
        inside = (terms < depth)[:, None] & (columns < width)[None, :]
        tile = tl.load(addresses_in(weight, expert, terms, columns), inside, 0.0)
    return tile


@triton.jit
def _with_bias(total: tl.tensor, bias: Strided, expert: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if bias is not None:
        places = expert.to(tl.int64) * bias.row_stride + columns.to(tl.int64) * bias.column_stride
        total += tl.load(bias.data + places, inside & (expert >= 0), 0.0).to(tl.float32)[None, :]
    return total
