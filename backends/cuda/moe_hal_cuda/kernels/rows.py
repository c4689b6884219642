"""Moving rows. A program owns 1024 elements of the output, 16 bytes a thread, and reads whatever they need."""

import triton
import triton.language as tl
from torch import Tensor

from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import WITH_ASSERTIONS, Target, ceil_div

_ELEMENTS = 1024
# How many of a token's rows are in flight at once.
_UNROLL = tl.constexpr(8)


def gather_rows(target: Target, x: Tensor, routes: Tensor, top_k: int, out: Tensor) -> None:
    grid, tile = _divide(out)
    target.launch(gather_kernel, grid, strided(x), routes, strided(out), *out.shape, x.shape[0], top_k, **tile)


def combine_rows(target: Target, rows: Tensor, slots: Tensor, weights: Tensor | None, out: Tensor) -> None:
    grid, tile = _divide(out)
    arguments = strided(rows), slots, weights, strided(out), *out.shape, rows.shape[0], slots.shape[1]
    target.launch(combine_kernel, grid, *arguments, **tile, **WITH_ASSERTIONS)


def _divide(out: Tensor) -> tuple[tuple[int], dict[str, int]]:
    count, width = out.shape
    columns = _ELEMENTS if width > 128 else 128 if width > 1 else 1
    rows = _ELEMENTS // max(columns, 8)
    return (ceil_div(count, rows) * ceil_div(width, columns),), {"ROWS": rows, "COLUMNS": columns}


@triton.jit
def _own_tile(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit(do_not_specialize=["count", "tokens", "top_k"])
def gather_kernel(
    x: Strided,
    routes: tl.tensor,
    out: Strided,
    count: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _own_tile(width, ROWS, COLUMNS)
    inside = (columns < width)[None, :]
    route = tl.load(routes + rows, rows < count, -1)
    token = route // top_k
    values = tl.load(addresses(x, token, columns), ((route >= 0) & (token < tokens))[:, None] & inside, 0.0)
    tl.store(addresses(out, rows, columns), values, (rows < count)[:, None] & inside)


@triton.jit(do_not_specialize=["tokens", "num_rows", "top_k"])
def combine_kernel(
    rows: Strided,
    slots: tl.tensor,
    weights: tl.tensor,
    out: Strided,
    tokens: tl.tensor,
    width: tl.tensor,
    num_rows: tl.tensor,
    top_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = _own_tile(width, ROWS, COLUMNS)
    inside = (columns < width)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # One assertion at the end: each has a barrier, which would stop the loads from overlapping.
    sound = token >= 0
    for first in range(0, top_k, _UNROLL):
        for step in tl.static_range(_UNROLL):
            route = token * top_k + first + step
            slot = tl.load(slots + route, (token < tokens) & (first + step < top_k), -1)
            kept = (slot >= 0) & (slot < num_rows)
            sound &= kept | (slot == -1)
            term = tl.load(addresses(rows, slot, columns), kept[:, None] & inside, 0.0).to(tl.float32)
            if weights is not None:
                term *= tl.load(weights + route, kept, 0.0)[:, None]
            total += term
    tl.store(addresses(out, token, columns), total, (token < tokens)[:, None] & inside)
    tl.device_assert(sound, "slots: a slot must be below the number of rows, or -1 for no row")
