"""Quantised weights made of random codes, so that no case depends on a quantiser.

Neighbouring scales differ by up to 16 times. Near-equal ones would hide a kernel that reads the wrong one.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moe_hal.weights.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight

# Takes E, out and in.
Maker = Callable[[int, int, int], QuantizedWeight]


def fp8(
    experts: int,
    rows: int,
    columns: int,
    *,
    grid: tuple[int, ...] = (),
    block: tuple[int, int] | None = None,
    parts: int = 1,
    scale_dtype: torch.dtype = torch.float32,
) -> Fp8Weight:
    """`grid` is the scale's shape after E, where -1 stands for `rows`. `block` overrides it."""
    codes = _bytes(experts, rows, columns)
    codes[codes & 0x7F == 0x7F] = 0  # The two NaNs.
    if block is not None:
        grid = (parts * -(-rows // parts // block[0]), -(-columns // block[1]))
    shape = (experts, *(rows if size < 0 else size for size in grid))
    return Fp8Weight(codes.view(torch.float8_e4m3fn), _scales(shape, 100, columns).to(scale_dtype), block, parts)


def int4(
    experts: int,
    rows: int,
    columns: int,
    *,
    group: int | None = 32,
    zeros: bool = False,
    scale_dtype: torch.dtype = torch.float32,
) -> Int4Weight:
    """A `group` of None is the whole row."""
    shape = (experts, rows, columns // (group or columns))
    scale = _scales(shape, 6, columns).to(scale_dtype)
    return Int4Weight(_bytes(experts, rows, columns // 2), scale, _bytes(*shape) % 16 if zeros else None)


def int8(
    experts: int, rows: int, columns: int, *, group: int | None = 32, scale_dtype: torch.dtype = torch.float32
) -> Int8Weight:
    scale = _scales((experts, rows, columns // (group or columns)), 74, columns).to(scale_dtype)
    return Int8Weight(_bytes(experts, rows, columns).view(torch.int8), scale)


def mxfp4(experts: int, rows: int, columns: int) -> Mxfp4Weight:
    exponents = _scales((experts, rows, columns // 32), 3, columns).log2().round() + 127
    return Mxfp4Weight(_bytes(experts, rows, columns // 2), exponents.to(torch.uint8))


def nvfp4(experts: int, rows: int, columns: int, *, halves: bool = True) -> Nvfp4Weight:
    """With `halves`, each half of an even number of rows has its own factor."""
    scale = torch.exp2(torch.rand(experts, rows, columns // 16) * 4 + 4).to(torch.float8_e4m3fn)
    factor = _scales((experts, 2) if halves and rows % 2 == 0 else (experts,), 3 * 64, columns)
    return Nvfp4Weight(_bytes(experts, rows, columns // 2), scale, factor)


# One form of each format, for cases about something else. `in` must be a multiple of 32.
FORMATS: dict[str, Maker] = {
    "fp8": partial(fp8, block=(16, 32)),
    "int4": partial(int4, zeros=True),
    "mxfp4": mxfp4,
    "int8": int8,
    "nvfp4": nvfp4,
}


def _bytes(*shape: int) -> Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def _scales(shape: tuple[int, ...], typical_code: float, columns: int) -> Tensor:
    """Scales with which a GEMM roughly keeps its input's size."""
    return torch.exp2(torch.rand(shape) * 4 - 3) / (typical_code * math.sqrt(columns))
