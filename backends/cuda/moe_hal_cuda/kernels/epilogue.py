"""What becomes of a tile's sums: the bias, the activation, and the stores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_hal_cuda.kernels.activations import curve, gated
from moe_hal_cuda.kernels.mainloops import Tile, columns_of, rows_of
from moe_hal_cuda.kernels.strided import Strided

_ZEROED_AT_ONCE = tl.constexpr(2048)


class Results(NamedTuple):
    """The epilogue's arguments. `out` is [rows, width]."""

    out: Any
    preactivation: Any
    width: Any
    bias: Any
    settings: Any
    last: None = None


@triton.jit
def finish_tile(total: tl.tensor, results: Results, tile: Tile, V: tl.constexpr) -> None:
    ROWS: tl.constexpr = V.rows
    COLUMNS: tl.constexpr = V.columns
    KIND: tl.constexpr = V.kind
    out, width = results.out, results.width
    projected = 2 * width if V.halves or V.interleaved else width
    rows, real = rows_of(tile, V)
    columns, inside = columns_of(tile, width if V.halves else projected, V)
    total = _with_bias(total, results.bias, tile.expert, columns, inside)
    if V.halves:
        gate, up = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        result = gated(gate, up, results.settings, KIND)
    elif V.interleaved:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        result = gated(gate, up, results.settings, KIND)
    elif KIND != "none":
        result = curve(total, results.settings, KIND)[0]
    else:
        result = total

    # Rounding everything before the first store halves the registers that the stores have to work around.
    result, total = result.to(out.dtype.element_ty), total.to(out.dtype.element_ty)
    outputs = tile.column_tile * result.shape[1] + tl.arange(0, result.shape[1])
    tl.store(out + rows[:, None] * width + outputs[None, :], result, real[:, None] & (outputs < width)[None, :])
    if results.preactivation is not None:
        kept = results.preactivation + rows[:, None] * projected + columns[None, :]
        tl.store(kept, total, real[:, None] & inside[None, :])


@triton.jit
def zero_rows(results: Results, start: tl.tensor, end: tl.tensor, V: tl.constexpr) -> None:
    """Zeros these rows of the pre-activation if it is kept, or else of `out`. All programs share the work."""
    if results.preactivation is None:
        matrix, width = results.out, results.width
    else:
        matrix, width = results.preactivation, 2 * results.width if V.halves or V.interleaved else results.width
    first, last = start.to(tl.int64) * width, end.to(tl.int64) * width
    for chunk in range(tl.program_id(0), tl.cdiv(last - first, _ZEROED_AT_ONCE), tl.num_programs(0)):
        places = first + chunk * _ZEROED_AT_ONCE + tl.arange(0, _ZEROED_AT_ONCE)
        tl.store(matrix + places, 0.0, places < last)


@triton.jit
def _with_bias(total: tl.tensor, bias: Strided, expert: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if bias is not None:
        places = expert.to(tl.int64) * bias.row_stride + columns.to(tl.int64) * bias.column_stride
        total += tl.load(bias.data + places, inside, 0.0).to(tl.float32)[None, :]
    return total
