"""Rounds a GEMM's input rows to e4m3, with a scale for each group of 128 columns.

A scale is a power of two. Floating codes are as fine under any scale, and this one needs no division and adds no error.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import Target, ceil_div
from moe_hal_cuda.tilings import FP8_GROUP

_GROUP = tl.constexpr(FP8_GROUP)
_ROWS = tl.constexpr(16)
# The largest code is 1.75 · 2^8. Adding this to a float's bits carries into the exponent if its mantissa is larger.
_ABOVE_LARGEST_MANTISSA = tl.constexpr(0x001FFFFF)
_LARGEST_EXPONENT = tl.constexpr(8)
_FP32_INFINITY = tl.constexpr(0x7F800000)


def round_rows(target: Target, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and their fp32 [rows, groups] scales."""
    count, width = rows.shape
    groups = ceil_div(width, FP8_GROUP)
    codes, scale = target.empty(rows.shape, torch.float8_e4m3fn), target.empty((count, groups), torch.float32)
    target.launch(round_kernel, (ceil_div(count, _ROWS.value) * groups,), strided(rows), codes, scale, count, width)
    return codes, scale


@triton.jit(do_not_specialize=["count"])
def round_kernel(x: Strided, codes: tl.tensor, scale: tl.tensor, count: tl.tensor, width: tl.tensor) -> None:
    groups = tl.cdiv(width, _GROUP)
    rows, group = (tl.program_id(0) // groups).to(tl.int64) * _ROWS + tl.arange(0, _ROWS), tl.program_id(0) % groups
    columns = group * _GROUP + tl.arange(0, _GROUP)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    rounded, scales = round_group(tl.load(addresses(x, rows, columns), inside, 0.0))
    tl.store(codes + rows[:, None] * width + columns[None, :], rounded, inside)
    tl.store(scale + rows * groups + group, scales, rows < count)


@triton.jit
def round_group(values: tl.tensor) -> tl.tuple:
    """The codes of [rows, 128] floats, and each row's scale. That is NaN if the row holds NaN or infinity."""
    values = values.to(tl.float32)
    # Magnitudes sort as their bits do, and there NaN is the largest.
    peak = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    exponent = tl.maximum(((peak + _ABOVE_LARGEST_MANTISSA) >> 23) - _LARGEST_EXPONENT, 1)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (values * inverse[:, None]).to(tl.float8e4nv), tl.where(peak < _FP32_INFINITY, scale, float("nan"))
