"""Checkpoints whose codes are FP8 or FP4."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_hal.weights.convert.arguments import by_matrix_or_row, with_expert_axis
from moe_hal.weights.formats import MXFP4_GROUP_SIZE, Fp8Weight, Mxfp4Weight, Nvfp4Weight

MX_BLOCK = (1, MXFP4_GROUP_SIZE)
# The types in which checkpoints hold powers of two, and pairs of FP4 codes.
EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)
FP4_PAIR_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def from_fp8(weight: Tensor, scale: Tensor, *, block: Sequence[int] | None = (128, 128)) -> Fp8Weight:
    """Block FP8, as DeepSeek-V3 and Qwen3 store it.

    Args:
        weight: float8_e4m3fn [out, in].
        scale: The checkpoint's `weight_scale_inv`, which multiplies the codes despite its name. Powers of two may come
            as exponent bytes (`scale_fmt="ue8m0"`).
        block: The config's `weight_block_size`, or None if there is one scale for each matrix, row or column.
    """
    codes = with_expert_axis("weight", weight, "[out, in]")
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"weight is {codes.dtype}, which cannot be converted exactly; FP8 codes must be float8_e4m3fn")
    if scale.dtype in EXPONENT_TYPES:
        scale = powers_of_two(scale)
    # A square matrix has as many columns as rows, so only the scale's shape tells which it belongs to.
    if block is None and scale.ndim == weight.ndim and scale.shape[-2] == 1 and scale.shape[-1] == codes.shape[2] > 1:
        block = (codes.shape[1], 1)
    if block is None:
        return Fp8Weight(codes, by_matrix_or_row("with no block, scale", scale, *codes.shape[:2]))
    return Fp8Weight(codes, with_expert_axis("scale", scale, "[row blocks, column blocks]"), (block[0], block[1]))


def from_mxfp8(weight: Tensor, scale: Tensor) -> Fp8Weight:
    """MXFP8: `weight` float8_e4m3fn [out, in], and `scale` exponent bytes [out, in/32]."""
    return from_fp8(weight, scale, block=MX_BLOCK)


def from_mxfp4(packed: Tensor, scale: Tensor) -> Mxfp4Weight:
    """DeepSeek-V4's FP4 experts, and the MXFP4 of compressed-tensors, ModelOpt and auto-round, sharing their memory.

    Args:
        packed: int8, uint8 or float4_e2m1fn_x2 [out, in/2].
        scale: [out, in/32], as exponent bytes or as floats that are powers of two.
    """
    scale = with_expert_axis("scale", scale, "[out, in/32]")
    if scale.dtype not in EXPONENT_TYPES:
        exponents = scale.float().to(torch.float8_e8m0fnu)
        if not torch.equal(exponents.float(), scale.float()):
            raise ValueError(f"MXFP4's scales must be powers of two, but these {scale.dtype} ones are not")
        scale = exponents
    return Mxfp4Weight(_fp4_pairs("packed", packed), scale.view(torch.uint8))


def from_gpt_oss(blocks: Tensor, scales: Tensor) -> Mxfp4Weight:
    """gpt-oss's MXFP4: `blocks` uint8 [E, out, in/32, 16] and `scales` uint8 [E, out, in/32], sharing their memory.

    Its gate and up rows alternate, so run the result with `Activation("gpt_oss", clamp=7.0, interleaved=True)`.
    """
    if blocks.shape != (*scales.shape, MXFP4_GROUP_SIZE // 2):
        raise ValueError(
            f"blocks must have shape [E, out, in/32, 16] and scales [E, out, in/32], but they have "
            f"{list(blocks.shape)} and {list(scales.shape)}"
        )
    return from_mxfp4(blocks.flatten(-2), scales)


def from_modelopt_nvfp4(weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Nvfp4Weight:
    """NVIDIA ModelOpt's NVFP4. The arguments have the checkpoint's names.

    Args:
        weight: uint8 [out, in/2].
        weight_scale: float8_e4m3fn [out, in/16].
        weight_scale_2: Multiplies the scales. There is one in all, one for each expert, or two for its gate and up.
    """
    packed = _fp4_pairs("weight", weight)
    scale = with_expert_axis("weight_scale", weight_scale, "[out, in/16]")
    experts, factor = len(packed), weight_scale_2.detach().float()
    # With two experts, only the shape tells a pair for each from one for each.
    if factor.numel() == 2 * experts and (weight.ndim == 2 or factor.shape[:2] == (experts, 2)):
        return Nvfp4Weight(packed, scale, factor.reshape(experts, 2))
    if factor.numel() not in (1, experts):
        raise ValueError(
            f"the global scale must have one value in all, or one or two for each of {experts} matrices, but has shape "
            f"{list(factor.shape)}"
        )
    return Nvfp4Weight(packed, scale, factor.flatten().expand(experts).contiguous())


def from_compressed_tensors_nvfp4(
    weight_packed: Tensor, weight_scale: Tensor, weight_global_scale: Tensor
) -> Nvfp4Weight:
    """compressed-tensors' `nvfp4-pack-quantized`, which auto-round writes too.

    It is ModelOpt's layout, but `weight_global_scale` divides the scales. The factor is its reciprocal in fp32.
    """
    if (weight_global_scale.float() == 0).any():
        raise ValueError("weight_global_scale holds a zero, which cannot divide the scales")
    return from_modelopt_nvfp4(weight_packed, weight_scale, weight_global_scale.float().reciprocal())


def powers_of_two(exponents: Tensor) -> Tensor:
    """bf16 holds every one of them."""
    return exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)


def _fp4_pairs(name: str, packed: Tensor) -> Tensor:
    packed = with_expert_axis(name, packed, "[out, in/2]")
    if packed.dtype not in FP4_PAIR_TYPES:
        raise TypeError(f"{name} must hold FP4 codes two to a byte, but is {packed.dtype}")
    return packed.view(torch.uint8)
