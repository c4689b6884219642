"""Quantising float weights, a few rows of one expert at a time."""

from collections.abc import Callable
from functools import partial
from numbers import Integral

import torch
from torch import Tensor

from moe_hal.weights import rounding
from moe_hal.weights.formats import (
    INT4_GROUP_SIZES,
    MXFP4_GROUP_SIZE,
    Fp8Weight,
    Int4Weight,
    Mxfp4Weight,
    QuantizedWeight,
)
from moe_hal.weights.nibbles import pack_nibbles

QUANTIZED_FORMATS = ("fp8", "int4", "mxfp4")
WHOLE_ROW = -1

_DEFAULT_GROUP_SIZES = {"fp8": WHOLE_ROW, "int4": 32, "mxfp4": MXFP4_GROUP_SIZE}
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The search passes over its values many times, so each thread takes as many as stay in its core's cache. An
# accelerator takes enough to hide its launches.
_ELEMENTS_FOR_A_THREAD = 2**17
_ELEMENTS_FOR_AN_ACCELERATOR = 2**24


def quantize(
    weight: Tensor, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> QuantizedWeight:
    """Rounds `weight` to a narrow format, on its own device. It needs little memory beyond the result.

    Args:
        weight: Floats [E, out, in], with any strides. A NaN or an infinity is an error.
        format: `"fp8"`, `"int4"` or `"mxfp4"`, for an `Fp8Weight`, `Int4Weight` or `Mxfp4Weight`.
        group_size: How many columns of a row share a scale, or -1 for the whole row. FP8 takes any size, and the whole
            row by default. int4 takes 32 (the default), 64, 128, 256 or the whole row. MXFP4 always has 32.
        zero_points: For int4, give each group a zero point: a byte more, and a closer fit.
    """
    _check_weight(weight)
    size = _group_size(format, group_size, weight.shape[2])
    if zero_points and format != "int4":
        raise ValueError(f"only int4 has zero points; leave zero_points out for {format}")

    experts, rows, columns = weight.shape
    grid = (experts, rows, -(-columns // size))
    empty = partial(torch.empty, dtype=torch.uint8, device=weight.device)
    result: QuantizedWeight
    if format == "fp8":
        block = None if size == columns else (1, size)
        result = Fp8Weight(empty(weight.shape, dtype=torch.float8_e4m3fn), empty(grid, dtype=torch.float32), block)
        _fill(result, weight, size, rounding.round_fp8)
    elif format == "int4":
        scale = empty(grid, dtype=rounding.INT4_SCALE_DTYPE)
        result = Int4Weight(empty(experts, rows, columns // 2), scale, empty(grid) if zero_points else None)
        _fill(result, weight, size, partial(rounding.round_int4, zero_points=zero_points))
    else:
        result = Mxfp4Weight(empty(experts, rows, columns // 2), empty(grid))
        _fill(result, weight, size, rounding.round_mxfp4)
    return result


def check_finite(weight: Tensor, name: str = "weight") -> None:
    """Raises if `weight` [E, out, in] holds what fp32 cannot, and says where."""
    if weight.is_meta or not weight.numel():
        return
    for expert, matrix in enumerate(weight.detach()):
        if not torch.stack((matrix.amin(), matrix.amax())).float().isfinite().all():
            row, column = matrix.float().isfinite().logical_not_().nonzero()[0].tolist()
            raise ValueError(
                f"{name}[{expert}, {row}, {column}] is {matrix[row, column].item()}; only numbers that are finite in "
                "float32 can be quantised"
            )


def _check_weight(weight: Tensor) -> None:
    if isinstance(weight, QuantizedWeight):
        raise TypeError("weight is quantised already; to round it a second time, pass weight.dequantize()")
    found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
    if found not in _FLOAT_DTYPES:
        raise TypeError(f"weight must be a tensor of float32, bfloat16 or float16, but is {found}")
    if weight.ndim != 3 or not weight.shape[2]:
        raise ValueError(
            f"weight must have shape [E, out, in] with in > 0, but has {list(weight.shape)}; for one matrix, pass "
            "weight[None]"
        )
    check_finite(weight)


def _group_size(format: str, asked: int | None, columns: int) -> int:
    if format not in QUANTIZED_FORMATS:
        raise ValueError(f"format must be one of {QUANTIZED_FORMATS}, but is {format!r}")
    if asked is None:
        asked = _DEFAULT_GROUP_SIZES[format]
    if isinstance(asked, bool) or not isinstance(asked, (int, Integral)):
        raise TypeError(f"group_size must be an int, but is {type(asked).__name__}")
    size = columns if asked == WHOLE_ROW else int(asked)

    if format == "fp8":
        if size < 1:
            raise ValueError(f"group_size must be positive, or {WHOLE_ROW} for the whole row, but is {asked}")
        return min(size, columns)
    if format == "mxfp4":
        if size != MXFP4_GROUP_SIZE:
            raise ValueError(f"mxfp4 always has groups of {MXFP4_GROUP_SIZE}, but group_size is {asked}; leave it out")
        if columns % size:
            raise ValueError(f"mxfp4 needs rows that are a multiple of {size} wide, but they are {columns}; use fp8")
        return size
    if columns % 2:
        raise ValueError(f"int4 packs two columns to a byte, so rows must have an even width, not {columns}; use fp8")
    dividing = [option for option in INT4_GROUP_SIZES if columns % option == 0]
    if size not in (*dividing, columns):
        accepted = " or ".join([*map(str, dividing), f"{WHOLE_ROW} (the whole row)"])
        raise ValueError(
            f"group_size must be {accepted} for rows of {columns}, but is {asked}; an int4 group is the whole row, or "
            f"one of {INT4_GROUP_SIZES} that divides it"
        )
    return size


@torch.no_grad()
def _fill(
    result: QuantizedWeight, weight: Tensor, size: int, round_groups: Callable[[Tensor, float], rounding.Rounded]
) -> None:
    if weight.is_meta:
        return
    target = result.operand()
    experts, rows, columns = weight.shape
    limit = min(torch.finfo(weight.dtype).max, torch.finfo(torch.float32).max)
    elements = _ELEMENTS_FOR_A_THREAD * torch.get_num_threads() if weight.is_cpu else _ELEMENTS_FOR_AN_ACCELERATOR
    rows_at_once = max(1, elements // columns)
    for expert in range(experts):
        for start in range(0, rows, rows_at_once):
            place = (expert, slice(start, start + rows_at_once))
            values = weight[place].float().contiguous()
            if columns % size:
                values = torch.nn.functional.pad(values, (0, -columns % size))
            codes, scale, zeros = round_groups(values.view(-1, size), limit)
            codes = codes.view(values.shape)[:, :columns]
            target.data.view(torch.uint8)[place] = codes if target.format == "fp8" else pack_nibbles(codes)
            for grid, found in ((target.scale, scale), (target.zeros, zeros)):
                if grid is not None and found is not None:
                    grid[place] = found.view(len(values), -1)
