"""The rules that size a GEMM's tiles. They read shapes and the card, and measure nothing."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal_cuda.target import ALL_REGISTERS, Card

DECODE_ROWS = 16
PREFILL_ROWS = 128
_FEWEST_STAGES = 3
_MOST_STAGES = 4
# Triton widens a load only if it knows that the address, the strides and the mask's bound are multiples of this.
_ALIGNMENT = 16


class Tiling(NamedTuple):
    """A program sums [rows, columns] results, `depth` terms at a step, with the loads of `stages` steps in flight."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def launch_options(self) -> dict[str, int]:
        options = dict(zip(("ROWS", "COLUMNS", "DEPTH", "num_warps", "num_stages"), self, strict=True))
        # Told its limit, ptxas schedules a tall tile so eagerly that it overshoots.
        return options | ALL_REGISTERS if self.rows == DECODE_ROWS else options


def tile_rows(num_rows: int, num_experts: int) -> int:
    """Decoding is bound by reading weights, and wants many small programs; prefill is bound by the tensor cores.

    Short tiles serve while the average expert fits in one. They also serve up to one tall tile's worth of rows, since
    a lone tall tile, as a router or a shared expert would have, leaves most of the card idle.
    """
    return DECODE_ROWS if num_rows <= max(DECODE_ROWS * num_experts, PREFILL_ROWS) else PREFILL_ROWS


@cache
def choose(card: Card, rows: int, wide: bool, quantized: bool = False, sums: int = 1) -> Tiling:
    """The tiling for `rows` rows a program.

    Args:
        wide: The activations have 16 bits, and every operand can be read 16 bytes at a time. If not, each element
            takes an address of its own or a scalar multiply, and only a small tile fits in registers.
        sums: How many tiles of results a program keeps: 2 for gate and up.
    """
    if rows == DECODE_ROWS:
        if not wide:
            return Tiling(rows, 64 // sums, 32, warps=4, stages=_FEWEST_STAGES)
        # Quantised weights are the left operand, of which a group of four warps takes 64 rows.
        columns, depth, warps = 64 if quantized else 64 // sums, 128, 4
    elif not wide:
        return Tiling(rows, (32 if quantized else 64) // sums, 16, warps=8, stages=_FEWEST_STAGES)
    elif not card.multiplies_from_shared:
        columns, depth, warps = 128 // sums, 64, 8
    else:
        columns, depth, warps = 128 if quantized else 256 // sums, 64, 8
    stage_bytes = 2 * depth * rows + (1 if quantized else 2) * depth * columns * sums
    return Tiling(rows, columns, depth, warps, min(_MOST_STAGES, card.shared_bytes // stage_bytes))


def is_aligned(tensor: Tensor, axis: int = -1) -> bool:
    """Whether `tensor` can be read 16 bytes at a time along `axis`."""
    strides = list(tensor.stride())
    if strides.pop(axis) != 1:
        return False
    return not any(number % _ALIGNMENT for number in (tensor.data_ptr(), tensor.shape[axis], *strides))


def dot_precision(dtype: torch.dtype) -> str:
    """fp32 goes through TF32 only if torch's own matmul may. Triton's default is that it always does."""
    return "tf32" if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
