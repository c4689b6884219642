"""The GEMM's compile-time choices, as one constant that its parts hand on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """Nothing here follows the token count, but through the tiling.

    Triton 3.6 takes a number here into a shape, or a string into a call, only as a local `tl.constexpr`.

    Attributes:
        format: The weights' format.
        multiplies_fp8: Whether FP8 weights meet rows that are rounded to FP8.
        weights_go_left: Whether the product is transposed.
        weights_by: `"pointers"`, `"tma"`, or `"tma_transposed"` for dense weights that are contiguous along `out`.
        untransposed: Whether the sums run along a quantised weight's `out`, as in backward.
        scale_columns: How many columns of a weight share a scale, or 0 if all do, so that every width shares a kernel.
        one_scale_a_tile: Whether the rows of a weight in one tile, or in each half of it, always share their scales.
        kind: The activation, or `"none"`.
        halves: Whether gate and up are the two halves of the weight's rows, and so of a tile's columns.
        interleaved: Whether they are the even and odd columns.
    """

    rows: int
    columns: int
    depth: int
    persistent: bool
    format: str
    codes_a_byte: int
    multiplies_fp8: bool
    converts_fp8: bool
    precision: str
    weights_go_left: bool
    weights_by: str
    rows_by_tma: bool
    untransposed: bool
    scale_columns: int
    scale_run: int
    one_scale_a_tile: bool
    kind: str
    halves: bool
    interleaved: bool
