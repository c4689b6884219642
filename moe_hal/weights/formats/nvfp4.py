"""NVFP4: e2m1 codes, with an e4m3 scale for each group of 16 and an fp32 factor for each matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats import e2m1
from moe_hal.weights.formats.base import QuantizedWeight, check_grid, check_type
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.rounding import Rounded, bounded, nonzero

NVFP4_GROUP_SIZE = 16

_SCALE = torch.finfo(torch.float8_e4m3fn)
# Which code to give a group's largest value. Codes are far apart above 4, so some groups do better without 6.
_CODES_FOR_THE_PEAK = (6.0, 6.5, 5.5, 4.0)
# Its product with the least scale and code is still a normal number.
_LEAST_FACTOR = 2.0**-116


@dataclass(frozen=True, eq=False)
class Nvfp4Weight(QuantizedWeight):
    """code · scale · factor, with e2m1 codes in groups of 16.

    Attributes:
        packed: uint8 [E, out, in/2], coded as `Mxfp4Weight`'s is.
        scale: float8_e4m3fn [E, out, in/16].
        factor: float32 [E], or [E, 2] for the first and the second half of the rows.
    """

    format = "nvfp4"
    number = 5
    packing = 2
    default_group_size = NVFP4_GROUP_SIZE
    extra = "factor"

    packed: Tensor
    scale: Tensor
    factor: Tensor

    def __post_init__(self) -> None:
        e2m1.check_tensors("Nvfp4Weight", self.packed, self.scale, torch.float8_e4m3fn, NVFP4_GROUP_SIZE)
        check_type("Nvfp4Weight: factor", self.factor, (torch.float32,))
        experts, rows, _ = self.packed.shape
        accepted: list[tuple[int, ...]] = [(experts,)] if rows % 2 else [(experts,), (experts, 2)]
        check_grid("Nvfp4Weight: factor", self.factor, accepted, "one for each expert, or for each half of its rows")
        super().__post_init__()

    def arguments(self) -> WeightArguments:
        return self.packed, self.scale, self.factor, self.format, (0, 0, 1)

    @staticmethod
    def _fields(codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        return codes, scale.view(torch.float8_e4m3fn) if scale.dtype is torch.uint8 else scale, extra

    @staticmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return e2m1.values_of(codes, dtype), scale.to(dtype)

    @staticmethod
    def check_group_size(asked: int, columns: int) -> int:
        return e2m1.fixed_group_size("nvfp4", NVFP4_GROUP_SIZE, asked, columns)

    @classmethod
    def empty(cls, like: Tensor, group_size: int, zero_points: bool) -> QuantizedWeight:
        """The factor is the least power of two that clips nothing, so every value is exact in bf16."""
        experts, rows, columns = like.shape
        packed = like.new_empty((experts, rows, columns // 2), dtype=torch.uint8)
        scale = like.new_empty((experts, rows, columns // group_size), dtype=torch.float8_e4m3fn)
        peaks = torch.maximum(like.amax((1, 2)), -like.amin((1, 2))) if rows else like.new_zeros(experts)
        least = (peaks.detach().float() / (e2m1.LARGEST * _SCALE.max)).clamp_(min=_LEAST_FACTOR)
        return cls(packed, scale, least.log2_().ceil_().exp2_())

    @staticmethod
    def round(groups: Tensor, limit: float, zero_points: bool) -> Rounded:
        """Keeps the best of a few scales."""
        magnitudes = groups.abs()
        peaks = magnitudes.amax(1, keepdim=True)
        ceiling = min(limit / e2m1.LARGEST, _SCALE.max / (1 - _SCALE.eps))
        scales = [bounded(peaks, code, ceiling, torch.float8_e4m3fn).float() for code in _CODES_FOR_THE_PEAK]
        rounder, scaled = e2m1.Rounder(groups), torch.empty_like(groups)
        # A scale of zero loses the whole group, which is the worst that any does.
        errors = [rounder.error(torch.div(magnitudes, scale, out=scaled)) * scale for scale in scales]
        scale = torch.cat(scales, 1).gather(1, torch.cat(errors, 1).nan_to_num_(torch.inf).argmin(1, keepdim=True))
        return Rounded(rounder.nearest_codes(magnitudes.div_(nonzero(scale)), groups), scale.to(torch.float8_e4m3fn))

    def for_cutting(self, runs: int) -> QuantizedWeight:
        if self.factor.ndim == 2 and runs != 2:
            raise ValueError(
                "these NVFP4 weights have a factor for each half of their rows, which are not gate and up, so their "
                "width cannot be cut; split whole experts"
            )
        return self
