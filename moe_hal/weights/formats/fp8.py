"""FP8: e4m3fn codes, with scales in blocks of any shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats.base import SCALE_DTYPES, WHOLE_ROW, QuantizedWeight, check_codes, check_grid, check_type
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.rounding import Rounded, bounded, nonzero

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True, eq=False)
class Fp8Weight(QuantizedWeight):
    """code · scale, with e4m3fn codes.

    Attributes:
        codes: float8_e4m3fn [E, out, in].
        scale: Per expert, [E], [E, 1] or [E, 1, 1]; per half of the rows, [E, 2]; per row, [E, out, 1]; or with
            `block`, [E, parts · ceil(out / parts / block[0]), ceil(in / block[1])].
        block: The rows and columns that share a scale.
        parts: 2 if the blocks start afresh at row out / 2, where gate ends and up begins.
    """

    format = "fp8"
    number = 1
    default_group_size = WHOLE_ROW
    activation_codes = torch.float8_e4m3fn

    codes: Tensor
    scale: Tensor
    block: tuple[int, int] | None = None
    parts: int = 1

    def __post_init__(self) -> None:
        check_codes("Fp8Weight: codes", self.codes, torch.float8_e4m3fn, "[E, out, in]")
        check_type("Fp8Weight: scale", self.scale, SCALE_DTYPES)
        experts, rows, columns = self.codes.shape
        if self.parts not in (1, 2) or rows % self.parts:
            raise ValueError(f"Fp8Weight: parts must be 1, or 2 with even rows, but is {self.parts} for {rows} rows")
        accepted: list[tuple[int, ...]]
        if self.block is None:
            accepted = [(experts,), (experts, 1), (experts, 1, 1), (experts, rows, 1)]
            accepted += [] if rows % 2 else [(experts, 2)]
            hint = "for a scale per block, pass block=(rows, columns)"
        else:
            if len(self.block) != 2 or min(self.block) < 1:
                raise ValueError(f"Fp8Weight: block must be two positive sizes, like (128, 128), but is {self.block}")
            row_blocks = self.parts * -(-(rows // self.parts) // self.block[0])
            accepted = [(experts, row_blocks, -(-columns // self.block[1]))]
            hint = f"that is for block={self.block} and parts={self.parts}; parts=2 starts blocks afresh half way down"
        check_grid("Fp8Weight: scale", self.scale, accepted, hint)
        super().__post_init__()

    def arguments(self) -> WeightArguments:
        if self.block is not None:
            return self.codes, self.scale, None, self.format, (*self.block, self.parts)
        if self.scale.ndim == 3:
            return self.codes, self.scale, None, self.format, (0, 0, 1)
        _, rows, columns = self.codes.shape
        grid = self.scale[(..., *(None,) * (3 - self.scale.ndim))]
        return self.codes, grid, None, self.format, (rows // max(grid.shape[1], 1), columns, 1)

    @classmethod
    def arguments_of(cls, codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> WeightArguments:
        if scale.ndim != 3:
            return cls.from_parts(codes, scale, extra, blocks, check=False).arguments()
        return codes, scale, None, cls.format, blocks if blocks[0] else (0, 0, 1)

    @property
    def blocks(self) -> Blocks:
        return (0, 0, self.parts) if self.block is None else (self.block[0], self.block[1], self.parts)

    @staticmethod
    def _fields(codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        codes = codes.view(torch.float8_e4m3fn) if codes.dtype is torch.uint8 else codes
        return codes, scale, (blocks[0], blocks[1]) if blocks[0] else None, blocks[2]

    @staticmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return codes.to(dtype), scale.to(dtype)

    @staticmethod
    def check_group_size(asked: int, columns: int) -> int:
        if asked < 1 and asked != WHOLE_ROW:
            raise ValueError(f"group_size must be positive, or {WHOLE_ROW} for the whole row, but is {asked}")
        return columns if asked == WHOLE_ROW else min(asked, columns)

    @classmethod
    def empty(cls, like: Tensor, group_size: int, zero_points: bool) -> QuantizedWeight:
        experts, rows, columns = like.shape
        scale = like.new_empty((experts, rows, -(-columns // group_size)), dtype=torch.float32)
        block = None if group_size == columns else (1, group_size)
        return cls(like.new_empty(like.shape, dtype=torch.float8_e4m3fn), scale, block)

    @staticmethod
    def round(groups: Tensor, limit: float, zero_points: bool) -> Rounded:
        """Maps the largest value to the largest code. Floating codes are as fine at any scale, so none is tried."""
        scale = bounded(groups.abs().amax(1, keepdim=True), _FP8_MAX, limit / _FP8_MAX, torch.float32)
        codes = (groups / nonzero(scale)).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
        return Rounded(codes.view(torch.uint8), scale)

    def for_cutting(self, runs: int) -> QuantizedWeight:
        rows = self.shape[1]
        if self.block is None:
            fits = self.scale.ndim != 2 or self.scale.shape[1] in (1, runs)
        else:
            whole_blocks = rows // runs % self.block[0] == 0 or self.block[0] >= rows
            fits = self.parts == runs or (self.parts == 1 and whole_blocks)
        if fits:
            return self
        # The blocks do not start where the runs do, so each row gets a scale of its own.
        _, _, grid, _, block_rows, block_columns, parts = self.operand()
        assert grid is not None
        row_blocks = torch.arange(rows // parts, device=self.device) // block_rows
        return Fp8Weight(self.codes, grid.unflatten(1, (parts, -1))[:, :, row_blocks].flatten(1, 2), (1, block_columns))

    def rows_with_one_scale(self, runs: int) -> int:
        row_blocks = self.scale.shape[1] if self.scale.ndim > 1 else 1
        by_halves = self.parts == 2 or self.scale.ndim == 2
        return 0 if row_blocks == 1 or (by_halves and row_blocks == runs) else self.operand().block_rows
