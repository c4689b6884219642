"""Reads a tile of quantised weights, and decodes it in registers.

A value is computed in fp32 and rounded once, to the activations' type. Codes become floats by moving their bits,
because a GPU converts integers to floats at a fraction of the rate of its other arithmetic.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moe_hal.backend import Weight
from moe_hal_cuda.kernels.strided import Stack, addresses_in, stack, strided
from moe_hal_cuda.target import ceil_div

# The float 2^23. Its last mantissa bit is worth 1, so OR-ing an integer into it adds that integer.
_INTEGER_BASE = tl.constexpr(0x4B000000)
_INT4_DEFAULT_ZERO = tl.constexpr(8)
# What makes up for the narrower format's exponent bias, when its bits are read as the wider one's.
_E4M3_IN_FP16 = tl.constexpr(2.0**8)
_E2M1_IN_FP32 = tl.constexpr(2.0**126)
_FP32_NAN = tl.constexpr(0x7FC00000)
_FP32_HALF_OF_LEAST_NORMAL = tl.constexpr(0x00400000)


class Scales(NamedTuple):
    """All of a `Weight` but its codes, as a kernel argument. Sizes count elements, but for `row_bytes`."""

    scale: Any
    zeros: Any
    factor: Any
    rows: Any
    columns: Any
    row_bytes: Any
    part_rows: Any
    block_rows: Any
    part_blocks: Any
    last: None = None


def scales_of(weight: Weight) -> Scales | None:
    if weight.scale is None:
        return None
    experts, rows, columns = weight.shape
    # sm_80 has no FP8 type, even for a pointer.
    scale = weight.scale.view(torch.uint8) if weight.scale.element_size() == 1 else weight.scale
    factor = None if weight.factor is None else strided(weight.factor.view(experts, -1).expand(experts, 2))
    zeros = None if weight.zeros is None or factor is not None else stack(weight.zeros)
    part_rows = rows // weight.parts
    blocks = part_rows, weight.block_rows, ceil_div(part_rows, weight.block_rows)
    return Scales(stack(scale), zeros, factor, rows, columns, weight.data.shape[2], *blocks)


def scale_columns(weight: Weight) -> int:
    """How many columns share a scale, or 0 if all do."""
    return 0 if weight.block_columns >= weight.shape[2] else weight.block_columns


@triton.jit
def scale_places(
    scales: Scales, grid: Stack, expert: tl.tensor, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Where `grid` has the entries for the weights at `rows` and `columns`, which broadcast."""
    if scales.block_rows == 1:
        block_rows = rows
    else:
        part = (rows >= scales.part_rows).to(tl.int32)
        block_rows = part * scales.part_blocks + (rows - part * scales.part_rows) // scales.block_rows
    block_columns = columns // V.scale_columns if V.scale_columns > 0 else columns * 0
    starts = grid.data + expert.to(tl.int64) * grid.expert_stride + block_rows.to(tl.int64) * grid.row_stride
    return starts + block_columns.to(tl.int64) * grid.column_stride


@triton.jit
def load_decoded(
    codes: tl.tuple,
    scales: Scales,
    expert: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """The fp32 [rows, COLUMNS] values, with zeros outside the matrix. `first_row` is the first of `rows`."""
    ROWS: tl.constexpr = rows.shape[0]
    RUNS: tl.constexpr = COLUMNS // V.scale_run
    BYTES: tl.constexpr = COLUMNS // V.codes_a_byte
    first_byte = tl.multiple_of(first_column // V.codes_a_byte, BYTES)
    real = (rows < scales.rows)[:, None]
    if V.weights_by == "tma":
        stored = tl.reshape(codes.load([expert, 0, first_row, first_byte]), (ROWS, BYTES))
    else:
        places = first_byte + tl.arange(0, BYTES)
        stored = tl.load(addresses_in(codes, expert, rows, places), real & (places < scales.row_bytes)[None, :], 0)
    run_starts = (first_column + tl.arange(0, RUNS) * V.scale_run)[None, :]
    scaled = real & (run_starts < scales.columns)
    scale = tl.load(scale_places(scales, scales.scale, expert, rows[:, None], run_starts, V), scaled, 0)

    if V.format == "fp8":
        values = _from_e4m3(stored, V.converts_fp8)
    elif V.format == "int8":
        values = _above_base(stored.to(tl.int32) ^ 128) - (2.0**23 + 128)
    elif V.format == "mxfp4":
        values, scale = _from_e2m1(_nibbles(stored)), _from_e8m0(scale)
    elif V.format == "nvfp4":
        values, scale = _from_e2m1(_nibbles(stored)), _from_e4m3(scale, V.converts_fp8)
    else:
        tl.static_assert(V.format == "int4", "no decoder for this format")
        if scales.zeros is None:
            values = _above_base(_nibbles(stored)) - (2.0**23 + _INT4_DEFAULT_ZERO)
        else:
            zeros = tl.load(scale_places(scales, scales.zeros, expert, rows[:, None], run_starts, V), scaled, 0)
            values = _above_base(_nibbles(stored)) - _spread(_above_base(zeros.to(tl.int32)), ROWS, RUNS, V.scale_run)
    values *= _spread(scale.to(tl.float32), ROWS, RUNS, V.scale_run)
    if scales.factor is not None:
        values *= _factor(scales, expert, rows)  # Last, since its product with a scale alone may overflow.
    if V.format == "int4" and V.scale_columns == 0:
        # Past a row's end the nibble is 0, which is not the value 0, and might round to infinity in fp16.
        values = tl.where((first_column + tl.arange(0, COLUMNS) < scales.columns)[None, :], values, 0.0)
    return values


@triton.jit
def _nibbles(stored: tl.tensor) -> tl.tensor:
    return tl.interleave(stored.to(tl.int32) & 15, stored.to(tl.int32) >> 4)


@triton.jit
def _factor(scales: Scales, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """NVFP4's factor for each row, as a column."""
    pair = scales.factor.data + expert.to(tl.int64) * scales.factor.row_stride
    return tl.where(rows < scales.rows // 2, tl.load(pair), tl.load(pair + scales.factor.column_stride))[:, None]


@triton.jit
def _spread(per_run: tl.tensor, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    if RUNS > 1:
        per_run = tl.reshape(tl.broadcast_to(per_run[:, :, None], (ROWS, RUNS, RUN)), (ROWS, RUNS * RUN))
    return per_run


@triton.jit
def _above_base(integers: tl.tensor) -> tl.tensor:
    return (integers | _INTEGER_BASE).to(tl.float32, bitcast=True)


@triton.jit
def _from_e4m3(codes: tl.tensor, CONVERTS_FP8: tl.constexpr) -> tl.tensor:
    if CONVERTS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        wide = codes.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True)
        values = tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * _E4M3_IN_FP16)
    return values


@triton.jit
def _from_e2m1(nibbles: tl.tensor) -> tl.tensor:
    return (((nibbles & 8) << 28) | ((nibbles & 7) << 22)).to(tl.float32, bitcast=True) * _E2M1_IN_FP32


@triton.jit
def _from_e8m0(codes: tl.tensor) -> tl.tensor:
    bits = tl.where(codes == 0, _FP32_HALF_OF_LEAST_NORMAL, codes.to(tl.int32) << 23)
    return tl.where(codes == 255, _FP32_NAN, bits).to(tl.float32, bitcast=True)
