"""MXFP4: e2m1 codes, with a power of two for each group of 32."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats import e2m1
from moe_hal.weights.formats.base import QuantizedWeight
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.rounding import Rounded

MXFP4_GROUP_SIZE = 32

_MXFP4_BIAS = 127
# Any scale serves a group of zeros, but integer kernels bound their error by it, and a large one sends them to floats.
_PEAK_OF_ZEROS = 2.0**-40


@dataclass(frozen=True, eq=False)
class Mxfp4Weight(QuantizedWeight):
    """code · 2^(scale - 127), with e2m1 codes in groups of 32. A scale of 255 means NaN.

    Attributes:
        packed: uint8 [E, out, in/2], low nibble first. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; bit 3 is
            the sign.
        scale: uint8 [E, out, in/32].
    """

    format = "mxfp4"
    number = 3
    packing = 2
    default_group_size = MXFP4_GROUP_SIZE

    packed: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        e2m1.check_tensors("Mxfp4Weight", self.packed, self.scale, torch.uint8, MXFP4_GROUP_SIZE)
        super().__post_init__()

    def arguments(self) -> WeightArguments:
        return self.packed, self.scale, None, self.format, (0, 0, 1)

    @staticmethod
    def _fields(codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        return codes, scale

    @staticmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Inductor has no float8_e8m0fnu. Its byte is fp32's exponent; at the ends, a mantissa bit gives 2^-127 or NaN.
        bits = scale.int() << 23 | ((scale == 0) | (scale == 255)).int() << 22
        return e2m1.values_of(codes, dtype), bits.view(torch.float32).to(dtype)

    @staticmethod
    def check_group_size(asked: int, columns: int) -> int:
        return e2m1.fixed_group_size("mxfp4", MXFP4_GROUP_SIZE, asked, columns)

    @classmethod
    def empty(cls, like: Tensor, group_size: int, zero_points: bool) -> QuantizedWeight:
        experts, rows, columns = like.shape
        packed = like.new_empty((experts, rows, columns // 2), dtype=torch.uint8)
        return cls(packed, packed.new_empty((experts, rows, columns // group_size)))

    @staticmethod
    def round(groups: Tensor, limit: float, zero_points: bool) -> Rounded:
        """Keeps the better of two scales: the smallest power of two that clips nothing, and half of it."""
        magnitudes = groups.abs()
        peaks = magnitudes.amax(1, keepdim=True)
        mantissa, exponent = torch.frexp(peaks.masked_fill_(peaks == 0, _PEAK_OF_ZEROS))
        top_mantissa, top_exponent = math.frexp(e2m1.LARGEST)
        highest = math.floor(math.log2(limit / e2m1.LARGEST))
        exponent = (exponent - top_exponent + (mantissa > top_mantissa)).clamp_(2 - _MXFP4_BIAS, highest)

        coarse, rounder = magnitudes.mul_(torch.exp2(-exponent.float())), e2m1.Rounder(groups)
        # An error on the finer grid is half as large once it is scaled back.
        finer = rounder.error(2 * coarse) < 2 * rounder.error(coarse)
        codes = rounder.nearest_codes(coarse.mul_(1 + finer.float()), groups)
        return Rounded(codes, (exponent + _MXFP4_BIAS - finer.int()).to(torch.uint8))
