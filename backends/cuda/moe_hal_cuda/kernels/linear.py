"""The router's GEMM, in one launch. All rows meet one small dense matrix, so there is no schedule to make or check."""

import triton
import triton.language as tl
from torch import Tensor

from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import Target, ceil_div
from moe_hal_cuda.tilings import dot_precision, is_aligned

# Up to here latency is the cost. So small tiles spread the weights over more SMs, and long steps read more at once.
MOST_ROWS_IN_SMALL_TILES = 512


def linear(target: Target, rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """out = rows · weightᵀ."""
    (count, depth), width = rows.shape, weight.shape[0]
    wide = rows.element_size() == 2 and is_aligned(rows) and is_aligned(weight)
    side, step = (16, 256 if wide else 32) if count <= MOST_ROWS_IN_SMALL_TILES else (64, 64 if wide else 16)
    target.launch(
        linear_kernel,
        (ceil_div(count, side) * ceil_div(width, side),),
        *(strided(rows), strided(weight.mT), out, count, width, depth),
        SIDE=side,
        STEP=step,
        DOT_PRECISION=dot_precision(rows.dtype),
        num_stages=4,
    )


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    x: Strided,
    weight_transposed: Strided,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
) -> None:
    across = tl.cdiv(width, SIDE)
    rows = (tl.program_id(0) // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    columns = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)
    real, inside = (rows < count)[:, None], (columns < width)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(tl.cdiv(depth, STEP)):
        terms = step * STEP + tl.arange(0, STEP)
        left = tl.load(addresses(x, rows, terms), real & (terms < depth)[None, :], 0.0)
        right = tl.load(addresses(weight_transposed, terms, columns), (terms < depth)[:, None] & inside, 0.0)
        total = tl.dot(left, right, total, DOT_PRECISION)
    tl.store(out + rows[:, None] * width + columns[None, :], total, real & inside)
