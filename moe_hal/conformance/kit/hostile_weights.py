"""Weights in every format whose values keep within given sizes, which is what drives their scales to the extremes.

A block's scale puts its size at the largest code, at code 1, or among the smallest codes. So the largest scales meet
small codes, and some FP8 blocks are all subnormal. Scales have both signs, and some are 0 or -0 under any codes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moe_hal import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight
from moe_hal.conformance.kit import hostile
from moe_hal.conformance.kit.inputs import LAYOUTS
from moe_hal.conformance.kit.kernel_calls import AnyWeight

GROUP = 32

_FP8_MAGNITUDES = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)

# Takes the [E, out, in] sizes, and the type of the rows that the weight will meet. Every value fits that type.
Maker = Callable[[Tensor, torch.dtype], AnyWeight]


def fp8(
    sizes: Tensor, dtype: torch.dtype, *, block: tuple[int, int] = (1, GROUP), scale_dtype: torch.dtype | None = None
) -> Fp8Weight:
    scale, limits = _scales(sizes, dtype, block, [448, 448, 1, 2**-6], scale_dtype or dtype)
    return Fp8Weight(_signed_codes(_FP8_MAGNITUDES, limits, 0x80).view(torch.float8_e4m3fn), scale, block)


def int4(
    sizes: Tensor,
    dtype: torch.dtype,
    *,
    zeros: bool = False,
    whole_row: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> Int4Weight:
    """Zero points go past the nibbles' range too, as GPTQ's 16 does."""
    group = sizes.shape[2] if whole_row else GROUP
    scale, limits = _scales(sizes, dtype, (1, group), [8, 15, 1, 255] if zeros else [8, 8, 1], scale_dtype or dtype)
    limits = limits.clamp(max=255).floor().unflatten(2, (-1, group))
    points = hostile.dealt(torch.tensor([0, 1, 7, 8, 15, 16, 128, 255] if zeros else [8]), *scale.shape, 1)
    points = torch.where(points - 15 <= limits.amin(3, keepdim=True), points, points % 16)
    low, high = (points - limits).clamp(min=0), (points + limits).clamp(max=15)
    nibbles = low + (torch.rand(low.shape) * (high - low + 1)).floor()
    return Int4Weight(_packed(nibbles.flatten(2)), scale, points[..., 0].to(torch.uint8) if zeros else None)


def int8(
    sizes: Tensor, dtype: torch.dtype, *, whole_row: bool = False, scale_dtype: torch.dtype | None = None
) -> Int8Weight:
    block = (1, sizes.shape[2] if whole_row else GROUP)
    scale, limits = _scales(sizes, dtype, block, [128, 128, 1], scale_dtype or dtype)
    low, high = -limits.clamp(max=128).floor(), limits.clamp(max=127).floor()
    return Int8Weight((low + (torch.rand(low.shape).double() * (high - low + 1)).floor()).to(torch.int8), scale)


def mxfp4(sizes: Tensor, dtype: torch.dtype) -> Mxfp4Weight:
    sizes, block = sizes.clamp(max=hostile.largest(dtype)), (1, GROUP)
    exponents = _wanted_scales(sizes, block, [6, 6, 1]).log2().floor().clamp(-127, 127)
    codes = _signed_codes(_FP4_MAGNITUDES, _limits(sizes, exponents.exp2(), block), 0x8)
    return Mxfp4Weight(_packed(codes), (exponents + 127).to(torch.uint8))


def nvfp4(sizes: Tensor, dtype: torch.dtype) -> Nvfp4Weight:
    """A factor puts its rows' largest size at the largest scale, at scale 1, or among the subnormal scales."""
    sizes, block = sizes.clamp(max=hostile.largest(dtype)), (1, 16)
    experts, rows, _ = sizes.shape
    peaks = sizes.unflatten(1, (2 - rows % 2, -1)).amax((2, 3))
    wanted = peaks / hostile.dealt(torch.tensor([6 * 448, 6 * 448, 6, 2**-6]), *peaks.shape)
    wanted = wanted.clamp(hostile.smallest(torch.float32), hostile.largest(torch.float32))
    factor = hostile.within(wanted, torch.float32, zero_share=0.03)
    by_row = factor.double().repeat_interleave(rows // factor.shape[1], 1)[:, :, None]
    tops = (_wanted_scales(sizes, block, [6, 6, 1, 0.5]) / by_row.abs()).nan_to_num(torch.inf)
    scale = _signed_codes(_FP8_MAGNITUDES, tops, 0x80, lowest=0.9).view(torch.float8_e4m3fn)
    codes = _signed_codes(_FP4_MAGNITUDES, _limits(sizes, scale.double() * by_row, block), 0x8)
    return Nvfp4Weight(_packed(codes), scale, factor.view(experts) if rows % 2 else factor)


# The usual forms. `in` must be a multiple of 32. Scales have the rows' type unless a form says otherwise.
FORMATS: dict[str, Maker] = {
    "dense": hostile.within,
    "fp8": fp8,
    "int4": int4,
    "int4_zeros": partial(int4, zeros=True),
    "mxfp4": mxfp4,
    "int8": int8,
    "nvfp4": nvfp4,
}
OTHER_FORMS: dict[str, Maker] = {
    "dense_transposed": lambda sizes, dtype: LAYOUTS["transposed"](hostile.within(sizes, dtype)),
    "fp8_per_row": partial(fp8, block=(1, 4096), scale_dtype=torch.float32),
    "fp8_per_expert": partial(fp8, block=(4096, 4096), scale_dtype=torch.float32),
    "fp8_odd_blocks": partial(fp8, block=(3, 7), scale_dtype=torch.float16),
    "int4_fp32_scales": partial(int4, scale_dtype=torch.float32),
    "int4_bf16_scales": partial(int4, scale_dtype=torch.bfloat16),
    "int4_whole_row": partial(int4, zeros=True, whole_row=True, scale_dtype=torch.float16),
    "int8_whole_row": partial(int8, whole_row=True, scale_dtype=torch.float32),
}


def _scales(
    sizes: Tensor, dtype: torch.dtype, block: tuple[int, int], top_codes: list[float], scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The grid of scales, and the largest magnitude that each element's code may then have."""
    sizes = sizes.clamp(max=hostile.largest(dtype))
    wanted = _wanted_scales(sizes, block, top_codes).clamp(min=hostile.smallest(scale_dtype))
    scale = hostile.within(wanted, scale_dtype, zero_share=0.06)
    return scale, _limits(sizes, scale, block)


def _wanted_scales(sizes: Tensor, block: tuple[int, int], top_codes: list[float]) -> Tensor:
    corners = sizes[:, :: block[0], :: block[1]]
    return corners / hostile.dealt(torch.tensor(top_codes), *corners.shape)


def _limits(sizes: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = (torch.arange(size) // step for size, step in zip(sizes.shape[1:], block, strict=True))
    return (sizes / scale.double().abs()[:, rows][:, :, columns]).nan_to_num(torch.inf)


def _signed_codes(magnitudes: Tensor, limits: Tensor, sign_bit: int, lowest: float = 0) -> Tensor:
    """`lowest` is the share of the allowed codes, from the smallest up, that are never drawn."""
    allowed = torch.searchsorted(magnitudes, limits.contiguous(), right=True)
    codes = ((lowest + (1 - lowest) * torch.rand(limits.shape).double()) * allowed).long()
    return (codes + sign_bit * torch.randint(0, 2, limits.shape)).to(torch.uint8)


def _packed(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
