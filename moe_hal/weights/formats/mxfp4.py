"""MXFP4: e2m1 codes, with a power of two for each group of 32."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats.base import WHOLE_ROW, QuantizedWeight, check_codes, check_grid, check_type
from moe_hal.weights.nibbles import unpack_nibbles
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.rounding import Rounded

MXFP4_GROUP_SIZE = 32
MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

_MXFP4_MAX = MXFP4_MAGNITUDES[-1]
_MXFP4_BIAS = 127
_MXFP4_SIGN = 8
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
        check_codes("Mxfp4Weight: packed", self.packed, torch.uint8, "[E, out, in/2]")
        check_type("Mxfp4Weight: scale", self.scale, (torch.uint8,))
        experts, rows, pairs = self.packed.shape
        if 2 * pairs % MXFP4_GROUP_SIZE:
            raise ValueError(f"Mxfp4Weight: rows must be a multiple of {MXFP4_GROUP_SIZE} wide, but are {2 * pairs}")
        accepted: list[tuple[int, ...]] = [(experts, rows, 2 * pairs // MXFP4_GROUP_SIZE)]
        check_grid("Mxfp4Weight: scale", self.scale, accepted, f"one for every {MXFP4_GROUP_SIZE} columns")
        super().__post_init__()

    def arguments(self) -> WeightArguments:
        return self.packed, self.scale, None, self.format, (0, 0, 1)

    @staticmethod
    def _fields(codes: Tensor, scale: Tensor, zeros: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        return codes, scale

    @staticmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        magnitudes = torch.tensor(MXFP4_MAGNITUDES, dtype=dtype, device=codes.device)
        values = torch.cat((magnitudes, -magnitudes))[unpack_nibbles(codes).int()]
        return values, scale.view(torch.float8_e8m0fnu).float().to(dtype)

    @staticmethod
    def check_group_size(asked: int, columns: int) -> int:
        if (size := columns if asked == WHOLE_ROW else asked) != MXFP4_GROUP_SIZE:
            raise ValueError(f"mxfp4 always has groups of {MXFP4_GROUP_SIZE}, but group_size is {asked}; leave it out")
        if columns % size:
            raise ValueError(f"mxfp4 needs rows that are a multiple of {size} wide, but they are {columns}; use fp8")
        return size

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
        top_mantissa, top_exponent = math.frexp(_MXFP4_MAX)
        highest = math.floor(math.log2(limit / _MXFP4_MAX))
        exponent = (exponent - top_exponent + (mantissa > top_mantissa)).clamp_(2 - _MXFP4_BIAS, highest)

        coarse = magnitudes.mul_(torch.exp2(-exponent.float()))
        # An error on the finer grid is half as large once it is scaled back.
        finer = _e2m1_error(2 * coarse) < 2 * _e2m1_error(coarse)
        codes = _e2m1_codes(coarse.mul_(1 + finer.float())).to(torch.uint8)
        codes.add_(groups.signbit().view(torch.uint8), alpha=_MXFP4_SIGN)
        return Rounded(codes, (exponent + _MXFP4_BIAS - finer.int()).to(torch.uint8))


def _e2m1_codes(magnitudes: Tensor) -> Tensor:
    """The nearest code, as a float. Codes rise along three lines: by 2 a unit up to 2, by 1 up to 4, and then by ½."""
    position = torch.minimum(2 * magnitudes, magnitudes + 2)
    return position.clamp_(max=(magnitudes / 2).add_(4)).clamp_(max=len(MXFP4_MAGNITUDES) - 1).round_()


def _e2m1_error(magnitudes: Tensor) -> Tensor:
    codes = _e2m1_codes(magnitudes)
    nearest = torch.maximum(codes / 2, codes - 2).clamp_(min=codes.mul_(2).sub_(8))
    error: Tensor = torch.linalg.vector_norm(nearest.sub_(magnitudes), dim=1, keepdim=True)
    return error
