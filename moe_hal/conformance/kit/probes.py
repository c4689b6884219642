"""Inputs that show how a kernel holds its activations. With random ones, the errors of a long sum would cancel."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moe_hal import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight
from moe_hal.conformance.kit import hostile

# Backends stream the weights for a few rows, and tile them for many.
FEW, MANY = 2, 14
_OUT = 16


def spread_rows(experts: int, count: int, width: int, dtype: torch.dtype, octaves: int) -> Tensor:
    """[E, count, width] in both signs, with sizes spread evenly over this many powers of two below 1."""
    shape = experts, count, width
    return (torch.exp2(-octaves * torch.rand(shape)) * hostile.signs(*shape)).to(dtype)


def zeroed(weight: QuantizedWeight, where: Tensor) -> QuantizedWeight:
    """`weight` with the code for 0 wherever `where`, which broadcasts to [E, out, in], is true. The scales stay."""
    (name, stored), *_ = weight.tensors().items()
    operand, codes = weight.operand(), stored.view(torch.uint8)
    zero = torch.tensor(weight.default_zero, dtype=torch.uint8)
    if operand.zeros is not None and weight.takes_zero_points:
        zero = operand.zeros.repeat_interleave(operand.block_columns, 2)
    if weight.packing == 1:
        codes = torch.where(where, zero, codes)
    else:
        nibbles = torch.where(where, zero, torch.stack((codes & 15, codes >> 4), 3).flatten(2))
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return dataclasses.replace(weight, **{name: codes.view(stored.dtype)})


def all_but_one(*shape: int) -> Tensor:
    """A mask that is false once in each row, in every column equally often."""
    columns = torch.arange(shape[-1])
    return hostile.dealt(columns, *shape[:-1], 1) != columns


def picking(weight: QuantizedWeight) -> QuantizedWeight:
    """`weight` with one value left in each row, so that each result shows the error of one activation."""
    return zeroed(weight, all_but_one(*weight.shape))


def extreme_rows(count: int, width: int, dtype: torch.dtype) -> Tensor:
    """[1, count, width], every element at its row's peak: just under a power of two or on one, in each run of signs."""
    signs = torch.tensor([[1.0, 1], [-1, -1], [1, -1]]).repeat(1, width // 2)
    rows = torch.cat(((1 - torch.finfo(dtype).eps / 2) * signs, signs))
    return rows[torch.arange(count) % len(rows)].to(dtype)[None]


def _extreme_bytes(pairs: list[list[int]], width: int) -> Tensor:
    return torch.tensor(pairs, dtype=torch.uint8).repeat(_OUT // len(pairs), width // 2)[None]


def _extreme_fp8(width: int) -> Fp8Weight:
    codes = _extreme_bytes([[0x7E, 0x7E], [0xFE, 0xFE], [0x7E, 0xFE], [0xFE, 0x7E]], width)
    return Fp8Weight(codes.view(torch.float8_e4m3fn), torch.full((1,), 2.0**-9))


def _extreme_int4(width: int, group: int, zeros: bool) -> Int4Weight:
    scale = torch.full((1, _OUT, width // group), 2.0 ** -math.ceil(math.log2(width)))
    points = torch.tensor([0, 8, 15, 255], dtype=torch.uint8).repeat_interleave(_OUT // 4)[:, None].expand(scale.shape)
    packed = _extreme_bytes([[byte, byte] for byte in (0xFF, 0x00, 0x0F, 0xF0)], width // 2)
    return Int4Weight(packed, scale, points.contiguous() if zeros else None)


def _extreme_int8(width: int, group: int) -> Int8Weight:
    codes = _extreme_bytes([[0x80, 0x80], [0x7F, 0x7F], [0x80, 0x7F], [0x7F, 0x80]], width)
    return Int8Weight(codes.view(torch.int8), torch.full((1, _OUT, width // group), 2.0**-15))


def _extreme_fp4_codes(width: int) -> Tensor:
    return _extreme_bytes([[byte, byte] for byte in (0x77, 0xFF, 0x7F, 0xF7)], width // 2)


def _extreme_mxfp4(width: int) -> Mxfp4Weight:
    return Mxfp4Weight(_extreme_fp4_codes(width), torch.full((1, _OUT, width // 32), 120, dtype=torch.uint8))


def _extreme_nvfp4(width: int) -> Nvfp4Weight:
    scale = torch.full((1, _OUT, width // 16), 448.0).to(torch.float8_e4m3fn)
    return Nvfp4Weight(_extreme_fp4_codes(width), scale, torch.full((1,), 2.0**-16))


# One expert whose codes are all at an end of their range, so that integer sums are as large as they can be.
EXTREME_WEIGHTS: dict[str, Callable[[], QuantizedWeight]] = {
    "fp8": partial(_extreme_fp8, 256),
    "int4_32_zeros": partial(_extreme_int4, 256, 32, zeros=True),
    "int4_256": partial(_extreme_int4, 256, 256, zeros=False),
    # 32,767 · 15 · 4,608 overflows 32 bits.
    "int4_whole_row_zeros": partial(_extreme_int4, 4608, 4608, zeros=True),
    "mxfp4": partial(_extreme_mxfp4, 256),
    # So does 32,767 · 128 · 640.
    "int8_whole_row": partial(_extreme_int8, 640, 640),
    "nvfp4": partial(_extreme_nvfp4, 256),
}
