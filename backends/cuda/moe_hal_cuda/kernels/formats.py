"""Reads a tile of quantised weights, and decodes it in registers.

A value is computed in fp32 and rounded once, to the activations' type. Codes become floats by moving their bits,
because a GPU converts integers to floats at a fraction of the rate of its other arithmetic.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moe_hal.backend import Weight
from moe_hal_cuda.kernels.strided import addresses_in, stack
from moe_hal_cuda.target import ceil_div

# The float 2^23. Its last mantissa bit is worth 1, so OR-ing an integer into it adds that integer.
_INTEGER_BASE = tl.constexpr(0x4B000000)
_INT4_DEFAULT_ZERO = tl.constexpr(8)
# What makes up for the narrower format's exponent bias, when its bits are read as the wider one's.
_E4M3_IN_FP16 = tl.constexpr(2.0**8)
_E2M1_IN_FP32 = tl.constexpr(2.0**126)
_FP32_NAN = tl.constexpr(0x7FC00000)
_FP32_HALF_OF_LEAST_NORMAL = tl.constexpr(0x00400000)


class Quantized(NamedTuple):
    """A `Weight` as a kernel argument. Sizes count elements, but for `row_bytes`."""

    codes: Any
    scale: Any
    zeros: Any
    rows: Any
    columns: Any
    row_bytes: Any
    part_rows: Any
    block_rows: Any
    part_blocks: Any


def quantized(weight: Weight) -> Quantized:
    assert weight.scale is not None
    _, rows, columns = weight.shape
    codes = weight.data.view(torch.uint8)  # sm_80 has no FP8 type, even for a pointer.
    zeros = None if weight.zeros is None else stack(weight.zeros)
    part_rows = rows // weight.parts
    blocks = part_rows, weight.block_rows, ceil_div(part_rows, weight.block_rows)
    return Quantized(stack(codes), stack(weight.scale), zeros, rows, columns, codes.shape[2], *blocks)


def scale_columns(weight: Weight) -> int:
    """How many columns share a scale, or 0 if all do, so that every width shares one compiled kernel."""
    return 0 if weight.block_columns >= weight.shape[2] else weight.block_columns


def scale_run(weight: Weight, tile_columns: int) -> int:
    """The longest runs into which a tile's columns can be cut so that each has one scale."""
    return math.gcd(scale_columns(weight), tile_columns)


@triton.jit
def load_decoded(
    weight: Quantized,
    expert: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    CONVERTS_FP8: tl.constexpr,
) -> tl.tensor:
    """The fp32 [rows, COLUMNS] values, with zeros outside the matrix."""
    tl.static_assert(FORMAT == "fp8" or FORMAT == "int4" or FORMAT == "mxfp4", "no decoder for this format")
    ROWS: tl.constexpr = rows.shape[0]
    RUNS: tl.constexpr = COLUMNS // SCALE_RUN
    real = (rows < weight.rows)[:, None]
    run_starts = first_column + tl.arange(0, RUNS) * SCALE_RUN
    scaled = real & (run_starts < weight.columns)[None, :]
    if weight.block_rows == 1:
        block_rows = rows
    else:
        part = (rows >= weight.part_rows).to(tl.int32)
        block_rows = part * weight.part_blocks + (rows - part * weight.part_rows) // weight.block_rows
    block_columns = run_starts // SCALE_COLUMNS if SCALE_COLUMNS > 0 else tl.zeros((RUNS,), tl.int32)
    scale = tl.load(addresses_in(weight.scale, expert, block_rows, block_columns), scaled, 0)

    PER_BYTE: tl.constexpr = 1 if FORMAT == "fp8" else 2
    places = tl.multiple_of(first_column // PER_BYTE, COLUMNS // PER_BYTE) + tl.arange(0, COLUMNS // PER_BYTE)
    codes = tl.load(addresses_in(weight.codes, expert, rows, places), real & (places < weight.row_bytes)[None, :], 0)
    if FORMAT == "fp8":
        values = _from_e4m3(codes, CONVERTS_FP8)
    else:
        nibbles = tl.interleave(codes.to(tl.int32) & 15, codes.to(tl.int32) >> 4)
        if FORMAT == "mxfp4":
            values = _from_e2m1(nibbles)
            scale = _from_e8m0(scale)
        elif weight.zeros is None:
            values = _above_base(nibbles) - (2.0**23 + _INT4_DEFAULT_ZERO)
        else:
            zeros = tl.load(addresses_in(weight.zeros, expert, block_rows, block_columns), scaled, 0)
            values = _above_base(nibbles) - _spread(_above_base(zeros.to(tl.int32)), ROWS, RUNS, SCALE_RUN)
    values *= _spread(scale.to(tl.float32), ROWS, RUNS, SCALE_RUN)
    if FORMAT == "int4" and SCALE_COLUMNS == 0:
        # Past a row's end the nibble is 0, which is not the value 0, and might round to infinity in fp16.
        values = tl.where((first_column + tl.arange(0, COLUMNS) < weight.columns)[None, :], values, 0.0)
    return values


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
