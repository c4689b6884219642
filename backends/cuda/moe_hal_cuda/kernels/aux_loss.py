"""The balancing loss, as partial sums and then their sum. The shapes alone fix the order, so there are no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import Target, ceil_div

_ROWS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_MOST_PARTS = tl.constexpr(512)


def aux_loss(target: Target, probs: Tensor, counts: Tensor, factor: float, out: Tensor) -> None:
    tokens, width = probs.shape
    num_tiles = ceil_div(tokens, _ROWS.value) * ceil_div(width, _COLUMNS.value)
    num_parts = min(num_tiles, _MOST_PARTS.value)
    parts = target.empty((num_parts,), torch.float32)
    target.launch(loss_parts_kernel, (num_parts,), strided(probs), counts, parts, tokens, width, num_tiles)
    target.launch(loss_total_kernel, (1,), parts, out, num_parts, float(factor))


@triton.jit(do_not_specialize=["tokens", "num_tiles"])
def loss_parts_kernel(
    probs: Strided, counts: tl.tensor, parts: tl.tensor, tokens: tl.tensor, width: tl.tensor, num_tiles: tl.tensor
) -> None:
    across = tl.cdiv(width, _COLUMNS)
    total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        rows = tile // across * _ROWS + tl.arange(0, _ROWS)
        columns = tile % across * _COLUMNS + tl.arange(0, _COLUMNS)
        inside = (rows < tokens)[:, None] & (columns < width)[None, :]
        count = tl.load(counts + columns, columns < width, 0).to(tl.float32)
        values = tl.load(addresses(probs, rows, columns), inside, 0.0).to(tl.float32)
        total += tl.where(inside, values * count[None, :], 0.0)
    tl.store(parts + tl.program_id(0), tl.sum(tl.sum(total, 0), 0))


@triton.jit(do_not_specialize=["num_parts"])
def loss_total_kernel(parts: tl.tensor, out: tl.tensor, num_parts: tl.tensor, factor: tl.tensor) -> None:
    places = tl.arange(0, _MOST_PARTS)
    tl.store(out, tl.sum(tl.load(parts + places, places < num_parts, 0.0), 0) * factor)
