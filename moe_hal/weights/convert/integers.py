"""Checkpoints whose codes are integers. Up to 4 bits they become an `Int4Weight`, and up to 8 an `Int8Weight`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_hal.weights.convert.arguments import by_matrix_or_row, with_expert_axis
from moe_hal.weights.convert.integer_codes import IntegerCodes
from moe_hal.weights.convert.words import WORD_BITS, as_our_codes, bits_for, bytes_of, unpack_words
from moe_hal.weights.formats import INT4_DEFAULT_ZERO, Int4Weight, Int8Weight
from moe_hal.weights.nibbles import pack_nibbles, unpack_nibbles

# The layout behind each `packing_format` of auto-round's integers.
AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}

_NIBBLES_PER_WORD = 8
# AWQ fills a word with the even columns of its eight, and then the odd ones. This is where each column lands.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# Flipping a nibble's top bit turns two's complement into an offset of 8.
_BOTH_SIGN_BITS = 0x88


def from_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    g_idx: Tensor | None,
    *,
    checkpoint_format: str,
    group_size: int | None = None,
) -> Int4Weight | Int8Weight:
    """GPTQ, from AutoGPTQ or GPTQModel. The shapes tell the bits, and 8 must be symmetric.

    No other tensor shows act-order or the format, so `g_idx` and `checkpoint_format` have no defaults.

    Args:
        qweight: int32 [in · bits/32, out].
        scales: [groups, out].
        qzeros: int32 [groups, out · bits/32].
        g_idx: Each column's group, or None if the checkpoint has no such tensor.
        checkpoint_format: The config's. `"gptq"` stores each zero point less one, and `"gptq_v2"` as it is.
        group_size: The config's. It may be left out if it is 32, 64, 128, 256 or the whole row, and divides the row.
    """
    return read_gptq(qweight, scales, qzeros, g_idx, checkpoint_format, group_size).weight()


def from_awq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, group_size: int | None = None
) -> Int4Weight | Int8Weight:
    """AutoAWQ's GEMM layout: `qweight` int32 [in, out/8], `scales` [groups, out] and `qzeros` int32 [groups, out/8]."""
    return read_awq(qweight, scales, qzeros, group_size).weight()


def from_auto_round(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, packing_format: str, group_size: int | None = None
) -> Int4Weight | Int8Weight:
    """auto-round's integers, in GPTQ's layouts or AWQ's. Only the config's `packing_format` tells which."""
    if packing_format not in AUTO_ROUND_PACKINGS:
        raise ValueError(f"packing_format must be one of {', '.join(AUTO_ROUND_PACKINGS)}, but is {packing_format!r}")
    if (layout := AUTO_ROUND_PACKINGS[packing_format]) == "awq":
        return from_awq(qweight, scales, qzeros, group_size=group_size)
    return from_gptq(qweight, scales, qzeros, None, checkpoint_format=layout, group_size=group_size)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor | Sequence[int],
    weight_zero_point: Tensor | None,
    weight_g_idx: Tensor | None,
    *,
    group_size: int | None = None,
) -> Int4Weight | Int8Weight:
    """compressed-tensors' `pack-quantized`. The arguments have the checkpoint's names, and are None where it lacks one.

    Args:
        weight_packed: int32 [out, ceil(in · bits/32)].
        weight_scale: [out, groups], or one for the matrix.
        weight_shape: [out, in], which tells the bits.
        weight_zero_point: int32 [ceil(out · bits/32), groups], if the scheme is asymmetric. 8 bits must not be.
        weight_g_idx, group_size: As `g_idx` and `group_size` are for `from_gptq`.
    """
    columns = int(torch.as_tensor(weight_shape).flatten()[-1])
    return read_packed(weight_packed, weight_scale, columns, weight_zero_point, weight_g_idx, group_size).weight()


def from_int8(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, g_idx: Tensor | None, *, group_size: int | None = None
) -> Int4Weight | Int8Weight:
    """Unpacked int8, as in compressed-tensors' `int-quantized` (W8A8) and ModelOpt's W8A16, sharing its memory.

    Args:
        weight: int8 [out, in].
        scale: [out, groups], [out], or one for the matrix.
        zero_point: In the shape of `scale`, or None if the checkpoint has none.
        g_idx, group_size: As for `from_gptq`.
    """
    return read_int8(weight, scale, zero_point, g_idx, group_size).weight()


def from_sglang_int4(
    packed: Tensor, scale: Tensor, zeros: Tensor | None, *, group_size: int | None = None
) -> Int4Weight | Int8Weight:
    """The `w1`, `w1_scale` and `w1_zp` of SGLang's XPU `fused_experts`, or its `w2`.

    Args:
        packed: int8 or uint8 [E, out, in/2], low nibble first. Nibbles are two's complement if `zeros` is None, and
            otherwise unsigned.
        scale: [E, out, groups].
        zeros: Whole numbers in the shape of `scale`, or None.
    """
    packed = with_expert_axis("packed", packed, "[out, in/2]")
    if packed.dtype not in (torch.int8, torch.uint8):
        raise TypeError(f"packed must be int8 or uint8, but is {packed.dtype}")
    packed, scale = packed.view(torch.uint8), with_expert_axis("scale", scale, "[out, groups]")
    if zeros is None:
        packed, whole = packed ^ _BOTH_SIGN_BITS, torch.full_like(scale, INT4_DEFAULT_ZERO, dtype=torch.int16)
    else:
        zeros = with_expert_axis("zeros", zeros, "[out, groups]")
        whole = zeros.clamp(0, 0xF).short()
        if not (whole == zeros).all():
            raise ValueError("fractional zero points, or ones outside 0 to 15, cannot be converted exactly")
    return IntegerCodes(packed, 2 * packed.shape[2], scale, whole, group_size).weight()


def read_gptq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None, stored_as: str, group_size: int | None
) -> IntegerCodes:
    if stored_as not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's {stored_as!r} checkpoint format is not supported; only 'gptq' and 'gptq_v2'")
    scale = with_expert_axis("scales", scales, "[groups, out]").mT
    qzeros = with_expert_axis("qzeros", qzeros, "[groups, out · bits/32]")
    words = with_expert_axis("qweight", qweight, "[in · bits/32, out]").mT
    bits = bits_for("qzeros", qzeros.shape[2], scale.shape[1])
    zeros = unpack_words("qzeros", qzeros, bits, scale.shape[1]).mT.short()
    if stored_as == "gptq":
        zeros = (zeros + 1) & (1 << bits) - 1
    columns = words.shape[2] * WORD_BITS // bits
    codes, shift = as_our_codes("qweight", words, bits, columns)
    return IntegerCodes(codes, columns, scale, zeros + shift, group_size, g_idx)


def read_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int | None) -> IntegerCodes:
    def by_row(name: str, words: Tensor) -> Tensor:
        nibbles = unpack_nibbles(bytes_of(name, words))
        return nibbles.view(*words.shape, _NIBBLES_PER_WORD)[..., _AWQ_PLACES].flatten(-2).mT

    scale = with_expert_axis("scales", scales, "[groups, out]").mT
    qweight = with_expert_axis("qweight", qweight, "[in, out/8]")
    if qweight.shape[2] * _NIBBLES_PER_WORD != scale.shape[1] or qweight.shape[1] % 2:
        raise ValueError(
            f"qweight {list(qweight.shape[1:])} and scales {list(scales.shape[-2:])} are not [in, out/8] and "
            "[groups, out]; of AWQ's layouts only 4-bit GEMM is supported, not GEMV, GEMV-fast or Marlin"
        )
    packed = torch.stack([pack_nibbles(by_row("qweight", matrix)).contiguous() for matrix in qweight])
    zeros = by_row("qzeros", with_expert_axis("qzeros", qzeros, "[groups, out/8]"))
    return IntegerCodes(packed, qweight.shape[1], scale, zeros.short(), group_size)


def read_packed(
    packed: Tensor, scale: Tensor, columns: int, zero_point: Tensor | None, g_idx: Tensor | None, group_size: int | None
) -> IntegerCodes:
    words = with_expert_axis("weight_packed", packed, "[out, ceil(in · bits/32)]")
    bits = bits_for("weight_packed", words.shape[2], columns)
    codes, shift = as_our_codes("weight_packed", words, bits, columns)
    grid, middle = _by_row("weight_scale", scale, packed), 1 << bits - 1
    if zero_point is None:
        zeros = torch.full_like(grid, middle, dtype=torch.int16)
    elif zero_point.dtype == torch.int32:
        zero_words = with_expert_axis("weight_zero_point", zero_point, "[ceil(out · bits/32), groups]")
        zeros = unpack_words("weight_zero_point", zero_words.mT, bits, words.shape[1]).mT.short()
    else:  # Only those of rows and groups are packed.
        zeros = _signed_zeros(zero_point, packed) + middle
    return IntegerCodes(codes, columns, grid, zeros + shift, group_size, g_idx)


def read_int8(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, g_idx: Tensor | None, group_size: int | None
) -> IntegerCodes:
    codes = with_expert_axis("weight", weight, "[out, in]")
    if codes.dtype != torch.int8:
        raise TypeError(f"weight must be int8, but is {codes.dtype}")
    grid = _by_row("scale", scale, weight)
    zeros = torch.zeros_like(grid, dtype=torch.int16) if zero_point is None else _signed_zeros(zero_point, weight)
    return IntegerCodes(codes, codes.shape[2], grid, zeros, group_size, g_idx)


def _signed_zeros(zero_point: Tensor, codes: Tensor) -> Tensor:
    if zero_point.dtype != torch.int8:
        raise TypeError(f"zero points that are not packed must be int8, but are {zero_point.dtype}")
    return _by_row("the zero point", zero_point, codes).short()


def _by_row(name: str, grid: Tensor, codes: Tensor) -> Tensor:
    """[E, out, groups], even if a whole matrix shares one value."""
    experts, rows = (1, *codes.shape)[-3:-1]
    if grid.ndim == codes.ndim and grid.shape[-1] > 1:
        return with_expert_axis(name, grid, "[out, groups]")
    return by_matrix_or_row(name, grid, experts, rows).expand(-1, rows, -1)
