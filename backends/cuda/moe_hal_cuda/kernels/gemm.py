"""The grouped GEMM's host side. One kernel serves `grouped_gemm` and both GEMMs of the fused experts.

It can gather its rows as it reads them, and apply the activation to its sums. `tiles` deals out its work, `mainloops`
makes a tile's sums, and `epilogue` finishes them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_hal.backend import Activation, Weight
from moe_hal_cuda import tilings
from moe_hal_cuda.kernels import formats
from moe_hal_cuda.kernels.activations import settings_of
from moe_hal_cuda.kernels.epilogue import Results
from moe_hal_cuda.kernels.mainloops import Inputs
from moe_hal_cuda.kernels.rounding import round_rows
from moe_hal_cuda.kernels.schedule import Schedule, schedule_runs
from moe_hal_cuda.kernels.strided import stack, strided
from moe_hal_cuda.kernels.tiles import gemm_kernel
from moe_hal_cuda.kernels.variant import Variant
from moe_hal_cuda.target import MOST_ROWS, Card, Target, ceil_div
from moe_hal_cuda.tilings import DECODE_ROWS, FP8_GROUP, WARP_GROUP_ROWS, Gemm, Tiling, is_aligned

_SHORTEST_WIDE_SCALE_RUN, _SHORTEST_LIGHT_SCALE_RUN = 16, 32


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
    """Writes the scheduled rows of `out`.

    With `zero_tail` it also zeros the rows past the last run: those of the pre-activation if that is kept, or of `out`.
    """
    order, top_k, activation, preactivation = first_layer or (None, 1, None, None)
    gemm = _describe(target.card, rows, weight, schedule, out, first_layer)
    tiling, row_scale = tilings.choose(target.card, gemm), None
    if gemm.arithmetic == "fp8" and not _rounds_as_it_reads(rows, tiling):
        rows, row_scale = round_rows(target, rows)
    variant = _variant(target.card, gemm, tiling, rows, weight, untransposed, first_layer)

    column_tiles = ceil_div(gemm.width, tiling.columns)
    programs = schedule.capacity * column_tiles * tiling.splits
    parts = target.empty((programs, tiling.rows, tiling.columns), torch.float32) if tiling.splits > 1 else None
    half_or_whole = gemm.width // 2 if gemm.halves else gemm.width
    settings = None if activation is None else settings_of(activation)
    target.launch(
        gemm_kernel,
        (min(programs, target.card.multiprocessors) if tiling.persistent else programs,),
        _descriptor(rows, tiling.rows, tiling.depth) if variant.rows_by_tma else strided(rows),
        _weight_operand(weight, variant),
        Inputs(order, top_k, row_scale, formats.scales_of(weight), half_or_whole, gemm.depth),
        Results(out, preactivation, out.shape[1], None if bias is None else strided(bias), settings),
        *(schedule.entries, schedule.capacity, column_tiles, parts, tiling.splits, int(zero_tail)),
        V=variant,
        **tiling.compiler_options(),
    )


def _describe(
    card: Card, rows: Tensor, weight: Weight, schedule: Schedule, out: Tensor, first_layer: FirstLayer | None
) -> Gemm:
    _, _, activation, preactivation = first_layer or (None, 1, None, None)
    halves = activation is not None and activation.gated and not activation.interleaved
    width = out.shape[1] * (1 if activation is None else activation.projections)
    run = formats.scale_columns(weight)
    if _multiplies_fp8(card, weight) and is_aligned(out):
        arithmetic, wide = "fp8", True
        bulky = run > 0 and not _has_one_scale_a_tile(weight, halves, FP8_GROUP)
    elif weight.format == "dense":
        arithmetic, wide = "dense", _is_wide(rows) and (is_aligned(weight.data) or is_aligned(weight.data, 1))
        bulky = not halves and (out.element_size() == 4 or preactivation is not None)
    else:
        arithmetic, wide = "decoded", _is_wide(rows) and is_aligned(weight.data) and run % _SHORTEST_WIDE_SCALE_RUN == 0
        bulky = run % _SHORTEST_LIGHT_SCALE_RUN != 0
    # A box of transposed gate and up would reach the tensor cores only by way of registers.
    boxed = weight.data.is_contiguous() or (weight.format == "dense" and weight.data.mT.is_contiguous() and not halves)
    return Gemm(schedule.load, width, rows.shape[1], arithmetic, wide and is_aligned(out), halves, bulky, boxed)


def _multiplies_fp8(card: Card, weight: Weight) -> bool:
    """Whether rows are rounded for this weight. With smaller blocks, scaling the sums would cost what FP8 gains."""
    allowed = weight.quantize_activations and weight.format == "fp8" and card.converts_fp8
    return allowed and is_aligned(weight.data) and formats.scale_columns(weight) % FP8_GROUP == 0


def _is_wide(rows: Tensor) -> bool:
    return rows.element_size() == 2 and is_aligned(rows)


def _rounds_as_it_reads(rows: Tensor, tiling: Tiling) -> bool:
    """Each program then repeats the rounding, which for a few rows costs less than a launch."""
    return tiling.rows == DECODE_ROWS and _is_wide(rows)


def _variant(
    card: Card,
    gemm: Gemm,
    tiling: Tiling,
    rows: Tensor,
    weight: Weight,
    untransposed: bool,
    first_layer: FirstLayer | None,
) -> Variant:
    # The host encodes a descriptor for every launch, which short tiles cannot repay.
    by_tma = gemm.wide and tiling.rows >= WARP_GROUP_ROWS and card.multiplies_from_shared
    box = "tma" if weight.data.is_contiguous() else "tma_transposed"
    scale_columns = formats.scale_columns(weight)
    return Variant(
        rows=tiling.rows,
        columns=tiling.columns,
        depth=tiling.depth,
        persistent=tiling.persistent,
        format=weight.format,
        codes_a_byte=weight.shape[2] // weight.data.shape[2],
        multiplies_fp8=gemm.arithmetic == "fp8",
        converts_fp8=card.converts_fp8,
        precision=tilings.dot_precision(rows.dtype),
        weights_go_left=tilings.weights_go_left(gemm.arithmetic, tiling.rows),
        weights_by=box if by_tma and gemm.boxed else "pointers",
        rows_by_tma=by_tma and first_layer is None and rows.is_contiguous(),
        untransposed=untransposed,
        scale_columns=scale_columns,
        scale_run=math.gcd(scale_columns, tiling.columns if untransposed else tiling.depth),
        one_scale_a_tile=gemm.arithmetic == "fp8" and _has_one_scale_a_tile(weight, gemm.halves, tiling.columns),
        kind="none" if first_layer is None else first_layer.activation.kind,
        halves=gemm.halves,
        interleaved=first_layer is not None and first_layer.activation.interleaved,
    )


def _has_one_scale_a_tile(weight: Weight, halves: bool, columns: int) -> bool:
    """Tiles start afresh with each half, and blocks with each part."""
    run = columns // 2 if halves else columns
    in_step = (weight.parts == 2) == halves or weight.shape[1] // 2 % run == 0
    return weight.block_rows % run == 0 and in_step


def _weight_operand(weight: Weight, variant: Variant) -> Any:
    """A descriptor has an axis for gate and up, so that one box takes some rows of both."""
    decodes = weight.format != "dense" and not variant.multiplies_fp8
    data = weight.data.view(torch.uint8) if decodes else weight.data  # sm_80 has no FP8 type, even for a pointer.
    halves = 2 if variant.halves else 1
    if variant.weights_by == "pointers":
        return stack(data if decodes else data.mT)
    if variant.weights_by == "tma_transposed":
        return _descriptor(data.mT, 1, variant.depth, variant.columns)
    rows, columns = (variant.depth, variant.columns) if variant.untransposed else (variant.columns, variant.depth)
    return _descriptor(data.unflatten(1, (halves, -1)), 1, halves, rows // halves, columns // variant.codes_a_byte)


def _descriptor(contiguous: Tensor, *tile: int) -> Any:
    """torch may give an axis of one element any stride, and the driver is stricter."""
    strides = [math.prod(contiguous.shape[axis + 1 :]) for axis in range(contiguous.ndim)]
    return TensorDescriptor(contiguous, contiguous.shape, strides, list(tile))
