"""int8: signed bytes, with a scale for each row or each group of columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats.base import SCALE_DTYPES, WHOLE_ROW, QuantizedWeight, check_codes, check_type
from moe_hal.weights.formats.integer_groups import check_integer_grid, integer_group_size
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.rounding import Rounded, as_bytes, bounded, nonzero

_INT8_MAX = 127
_SCALE_DTYPE = torch.bfloat16


@dataclass(frozen=True, eq=False)
class Int8Weight(QuantizedWeight):
    """code · scale, with a scale for each group of columns.

    Attributes:
        codes: int8 [E, out, in], -128 included.
        scale: [E, out, in/group], for a group of 32, 64, 128 or 256, or the whole row.
    """

    format = "int8"
    number = 4
    default_group_size = WHOLE_ROW

    codes: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        check_codes("Int8Weight: codes", self.codes, torch.int8, "[E, out, in]")
        check_type("Int8Weight: scale", self.scale, SCALE_DTYPES)
        check_integer_grid("Int8Weight: scale", self.scale, self.codes.shape)
        super().__post_init__()

    @property
    def group_size(self) -> int:
        return self.codes.shape[2] // self.scale.shape[2]

    def arguments(self) -> WeightArguments:
        return self.codes, self.scale, None, self.format, (0, 0, 1)

    @staticmethod
    def _fields(codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        return codes.view(torch.int8) if codes.dtype is torch.uint8 else codes, scale

    @staticmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return codes.to(dtype), scale.to(dtype)

    @staticmethod
    def check_group_size(asked: int, columns: int) -> int:
        return integer_group_size("int8", asked, columns)

    @classmethod
    def empty(cls, like: Tensor, group_size: int, zero_points: bool) -> QuantizedWeight:
        experts, rows, columns = like.shape
        scale = like.new_empty((experts, rows, columns // group_size), dtype=_SCALE_DTYPE)
        return cls(like.new_empty(like.shape, dtype=torch.int8), scale)

    @staticmethod
    def round(groups: Tensor, limit: float, zero_points: bool) -> Rounded:
        """Maps the largest value to 127. With so many codes, clipping it would gain nothing."""
        scale = bounded(groups.abs().amax(1, keepdim=True), _INT8_MAX, limit / _INT8_MAX, _SCALE_DTYPE)
        codes = (groups / nonzero(scale.float())).round_().clamp_(-_INT8_MAX, _INT8_MAX)
        return Rounded(as_bytes(codes), scale)
