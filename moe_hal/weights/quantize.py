"""Quantising float weights, a few rows of one expert at a time."""

from numbers import Integral

import torch
from torch import Tensor

from moe_hal.storage import check_storage
from moe_hal.weights.formats import FORMAT_TYPES, FORMATS, QuantizedWeight
from moe_hal.weights.nibbles import pack_nibbles

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The search passes over its values many times, so each thread takes as many as stay in the cache. An
# accelerator takes enough to hide its launches.
_ELEMENTS_FOR_A_THREAD = 2**18
_ELEMENTS_FOR_AN_ACCELERATOR = 2**24
# Further threads divide the same values, which keeps the search's own memory to some tens of MiB.
_MOST_SHARES = 8


def quantize(
    weight: Tensor, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> QuantizedWeight:
    """Rounds `weight` to a narrow format, on its own device. It needs little memory beyond the result.

    Args:
        weight: Floats [E, out, in], with any strides. A NaN or an infinity is an error.
        format: `"fp8"`, `"int8"`, `"int4"`, `"mxfp4"` or `"nvfp4"`, for an `Fp8Weight`, an `Int8Weight`, and so on.
        group_size: How many columns of a row share a scale, or -1 for the whole row. FP8 takes any size, and int8 and
            int4 take 32, 64, 128 or 256. The default is 32 for int4, and the whole row for the other two. MXFP4 always
            has 32, and NVFP4 16.
        zero_points: For int4, give each group a zero point: a byte more, and a closer fit.
    """
    _check_weight(weight)
    if format not in FORMATS[1:]:
        raise ValueError(f"format must be one of {FORMATS[1:]}, but is {format!r}")
    descriptor = FORMAT_TYPES[format]
    asked = descriptor.default_group_size if group_size is None else group_size
    if isinstance(asked, bool) or not isinstance(asked, (int, Integral)):
        raise TypeError(f"group_size must be an int, but is {type(asked).__name__}")
    size = descriptor.check_group_size(int(asked), weight.shape[2])
    if zero_points and not descriptor.takes_zero_points:
        raise ValueError(f"only int4 has zero points; leave zero_points out for {format}")
    result = descriptor.empty(weight, size, zero_points)
    _fill(result, weight, size)
    return result


def check_finite(weight: Tensor, name: str = "weight") -> None:
    """Raises if `weight` [E, out, in] holds what fp32 cannot, and says where."""
    if weight.is_meta or not weight.numel():
        return
    check_storage(name, weight)
    for expert, matrix in enumerate(weight.detach()):
        if not torch.stack((matrix.mT if matrix.mT.is_contiguous() else matrix).aminmax()).float().isfinite().all():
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


@torch.no_grad()
def _fill(result: QuantizedWeight, weight: Tensor, size: int) -> None:
    if weight.is_meta:
        return
    target = result.operand()
    experts, rows, columns = weight.shape
    limit = min(torch.finfo(weight.dtype).max, torch.finfo(torch.float32).max)
    shares = min(torch.get_num_threads(), _MOST_SHARES)
    elements = _ELEMENTS_FOR_A_THREAD * shares if weight.is_cpu else _ELEMENTS_FOR_AN_ACCELERATOR
    rows_at_once = max(1, elements // columns)
    zero_points = target.zeros if result.takes_zero_points else None
    for expert, factor in enumerate([1.0] * experts if target.factor is None else target.factor.tolist()):
        for start in range(0, rows, rows_at_once):
            place = (expert, slice(start, start + rows_at_once))
            values = weight[place].float().contiguous()
            if factor != 1:
                values = values / factor
            if columns % size:
                values = torch.nn.functional.pad(values, (0, -columns % size))
            codes, scale, zeros = result.round(values.view(-1, size), limit / factor, zero_points is not None)
            codes = codes.view(values.shape)[:, :columns]
            target.data.view(torch.uint8)[place] = codes if result.packing == 1 else pack_nibbles(codes)
            for grid, found in ((target.scale, scale), (zero_points, zeros)):
                if grid is not None and found is not None:
                    grid[place] = found.view(len(values), -1)
