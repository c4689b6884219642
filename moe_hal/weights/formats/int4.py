"""int4: four-bit integers, with a scale and perhaps a zero point for each group of columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats.base import SCALE_DTYPES, QuantizedWeight, check_codes, check_grid, check_type
from moe_hal.weights.formats.integer_groups import check_integer_grid, integer_group_size
from moe_hal.weights.nibbles import unpack_nibbles
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.rounding import Rounded, as_bytes, bounded, nonzero

INT4_DEFAULT_ZERO = 8
INT4_SCALE_DTYPE = torch.bfloat16

_INT4_MAX = 15
# How many steps to try from zero to a group's extreme value, or with a zero point, across its range. The first of each
# is plain rounding.
_STEPS_TO_EXTREME = (8.0, 7.0, 7.5, 8.4, 8.9)
_STEPS_ACROSS_RANGE = (15.0, 14.3, 15.6, 16.2, 16.9)


@dataclass(frozen=True, eq=False)
class Int4Weight(QuantizedWeight):
    """(nibble - zero) · scale, with a scale for each group of columns.

    Attributes:
        packed: uint8 [E, out, in/2], low nibble first.
        scale: [E, out, in/group], for a group of 32, 64, 128 or 256, or the whole row.
        zeros: uint8 in the shape of `scale`. Left out, every zero point is 8.
    """

    format = "int4"
    number = 2
    packing = 2
    default_group_size = 32
    takes_zero_points = True
    default_zero = INT4_DEFAULT_ZERO

    packed: Tensor
    scale: Tensor
    zeros: Tensor | None = None

    def __post_init__(self) -> None:
        check_codes("Int4Weight: packed", self.packed, torch.uint8, "[E, out, in/2]")
        check_type("Int4Weight: scale", self.scale, SCALE_DTYPES)
        experts, rows, pairs = self.packed.shape
        check_integer_grid("Int4Weight: scale", self.scale, (experts, rows, 2 * pairs))
        if self.zeros is not None:
            check_type("Int4Weight: zeros", self.zeros, (torch.uint8,))
            check_grid("Int4Weight: zeros", self.zeros, [tuple(self.scale.shape)], "one for each scale")
        super().__post_init__()

    @property
    def group_size(self) -> int:
        return 2 * self.packed.shape[2] // self.scale.shape[2]

    def arguments(self) -> WeightArguments:
        return self.packed, self.scale, self.zeros, self.format, (0, 0, 1)

    @staticmethod
    def _fields(codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        return codes, scale, extra

    @staticmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return unpack_nibbles(codes).to(dtype), scale.to(dtype)

    @staticmethod
    def check_group_size(asked: int, columns: int) -> int:
        if columns % 2:
            raise ValueError(
                f"int4 packs two columns to a byte, so rows must have an even width, not {columns}; use fp8"
            )
        return integer_group_size("int4", asked, columns)

    @classmethod
    def empty(cls, like: Tensor, group_size: int, zero_points: bool) -> QuantizedWeight:
        experts, rows, columns = like.shape
        packed = like.new_empty((experts, rows, columns // 2), dtype=torch.uint8)
        scale = like.new_empty((experts, rows, columns // group_size), dtype=INT4_SCALE_DTYPE)
        return cls(packed, scale, packed.new_empty(scale.shape) if zero_points else None)

    @staticmethod
    def round(groups: Tensor, limit: float, zero_points: bool) -> Rounded:
        """Tries a few grids, fits a scale to each one's codes by least squares, and keeps the best.

        With no zero point, codes run from -8 to 7, so the scale takes the sign that gives -8 to the extreme value.
        """
        low, high = groups.amin(1).clamp_(max=0), groups.amax(1).clamp_(min=0)
        largest = torch.maximum(-low, high)
        # The search sees values within ±1, whose squares neither overflow nor vanish.
        unit = nonzero(largest)
        low, high = low / unit, high / unit

        # Torch is slow over short rows, so what each trial has for each group lies as [trials, G].
        if zero_points:
            steps = nonzero(high - low) / groups.new_tensor(_STEPS_ACROSS_RANGE)[:, None]
            zeros = (_INT4_MAX / 2 - (high + low) / (2 * steps)).round_().clamp_(0, _INT4_MAX)
        else:
            steps = torch.where(high > -low, -1.0, 1.0) / groups.new_tensor(_STEPS_TO_EXTREME)[:, None]
            zeros = steps.new_full((len(steps), 1), INT4_DEFAULT_ZERO)
        values = groups / unit[:, None]
        rounded, spare = torch.empty_like(values), torch.empty_like(values)

        def levels(numbers: Tensor, step: Tensor, zero: Tensor) -> Tensor:
            torch.div(numbers, step[:, None], out=rounded).round_()
            if zero_points:
                return rounded.add_(zero[:, None]).clamp_(0, _INT4_MAX).sub_(zero[:, None])
            return rounded.clamp_(-INT4_DEFAULT_ZERO, _INT4_MAX - INT4_DEFAULT_ZERO)

        products, squares = torch.empty_like(steps), torch.empty_like(steps)
        for step, zero, product, square in zip(steps, zeros, products, squares, strict=True):
            tried = levels(values, step, zero)
            torch.sum(torch.mul(tried, values, out=spare), 1, out=product)
            torch.sum(tried.mul_(tried), 1, out=square)

        ceiling = limit / torch.maximum(zeros, _INT4_MAX - zeros)
        scales = bounded(products / squares.clamp(min=1) * largest, 1.0, ceiling, INT4_SCALE_DTYPE)
        # The squared error with the scale as it will be stored, less the term that every trial shares.
        fitted = scales.float() / unit
        best = (fitted * (fitted * squares - 2 * products)).min(0, keepdim=True).indices

        scale, zero = scales.gather(0, best)[0], zeros.expand_as(scales).gather(0, best)[0]
        codes = levels(groups, nonzero(scale.float()), zero).add_(zero[:, None] if zero_points else INT4_DEFAULT_ZERO)
        return Rounded(as_bytes(codes), scale[:, None], zero[:, None].byte() if zero_points else None)
