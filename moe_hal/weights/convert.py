"""Other libraries' quantised weights as ours. Codes are only moved, never rounded again, so every value is the same.

Each `from_` function takes one matrix as a checkpoint holds it, and gives a weight with E = 1; or it takes tensors that
have a leading expert axis. `join_gate_up` and `stack` then build the `w13` and `w2` of `fused_experts`. What cannot be
converted exactly raises a `ValueError` that names it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe_hal.weights.formats import (
    INT4_DEFAULT_ZERO,
    INT4_GROUP_SIZES,
    MXFP4_GROUP_SIZE,
    Fp8Weight,
    Int4Weight,
    Mxfp4Weight,
    QuantizedWeight,
)
from moe_hal.weights.nibbles import pack_nibbles, unpack_nibbles

__all__ = [
    "from_awq",
    "from_compressed_tensors",
    "from_fp8",
    "from_gpt_oss",
    "from_gptq",
    "from_sglang_int4",
    "join_gate_up",
    "stack",
]

_Weight = TypeVar("_Weight", bound=QuantizedWeight)

_NIBBLES_PER_WORD = 8
# AWQ fills a word with the even columns of its eight, and then the odd ones. This is where each column lands.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# Flipping a nibble's top bit turns two's complement into an offset of 8.
_BOTH_SIGN_BITS = 0x88


def from_fp8(weight: Tensor, scale: Tensor, *, block: Sequence[int] | None = (128, 128)) -> Fp8Weight:
    """Block FP8, as DeepSeek-V3 and Qwen3 store it.

    Args:
        weight: float8_e4m3fn [out, in].
        scale: The checkpoint's `weight_scale_inv`, which multiplies the codes despite its name. Powers of two may come
            as exponent bytes (`scale_fmt="ue8m0"`).
        block: The config's `weight_block_size`, or None if there is one scale for each matrix, row or column.
    """
    codes = _with_expert_axis("weight", weight, "[out, in]")
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"weight is {codes.dtype}, which cannot be converted exactly; FP8 codes must be float8_e4m3fn")
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scale = scale.view(torch.float8_e8m0fnu).float()
    # A square matrix has as many columns as rows, so only the scale's shape tells which it belongs to.
    if block is None and scale.ndim == weight.ndim and scale.shape[-2] == 1 and scale.shape[-1] == codes.shape[2] > 1:
        block = (codes.shape[1], 1)
    if block is None:
        shares = scale.numel() // max(len(codes), 1)
        if shares not in (1, codes.shape[1]) or shares * len(codes) != scale.numel():
            raise ValueError(f"with no block, scale must have one value a matrix or row, but has {list(scale.shape)}")
        return Fp8Weight(codes, scale.reshape(len(codes), shares, 1))
    return Fp8Weight(codes, _with_expert_axis("scale", scale, "[row blocks, column blocks]"), (block[0], block[1]))


def from_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    g_idx: Tensor | None,
    *,
    checkpoint_format: str,
    group_size: int | None = None,
) -> Int4Weight:
    """Four-bit GPTQ, from AutoGPTQ or GPTQModel.

    No other tensor shows act-order or the format, so `g_idx` and `checkpoint_format` have no defaults.

    Args:
        qweight: int32 [in/8, out].
        scales: [groups, out].
        qzeros: int32 [groups, out/8].
        g_idx: Each column's group, or None if the checkpoint has no such tensor.
        checkpoint_format: The config's. `"gptq"` stores each zero point less one, and `"gptq_v2"` as it is.
        group_size: The config's. It may be left out if it is 32, 64, 128, 256 or the whole row, and divides the row.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's {checkpoint_format!r} checkpoint format is not supported; only 'gptq' and 'gptq_v2'")
    scale = _with_expert_axis("scales", scales, "[groups, out]").mT
    zeros = unpack_nibbles(_bytes_of("qzeros", _with_expert_axis("qzeros", qzeros, "[groups, out/8]"))).mT
    _check_four_bits("qzeros", zeros.shape[1], scale.shape[1])
    if checkpoint_format == "gptq":
        zeros = (zeros + 1) & 0xF
    packed = _bytes_of("qweight", _with_expert_axis("qweight", qweight, "[in/8, out]").mT)
    return _int4(packed, scale, zeros, group_size, g_idx)


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor, *, group_size: int | None = None) -> Int4Weight:
    """AutoAWQ's GEMM layout: `qweight` int32 [in, out/8], `scales` [groups, out] and `qzeros` int32 [groups, out/8]."""

    def by_row(name: str, words: Tensor) -> Tensor:
        nibbles = unpack_nibbles(_bytes_of(name, words))
        return nibbles.view(*words.shape, _NIBBLES_PER_WORD)[..., _AWQ_PLACES].flatten(-2).mT

    scale = _with_expert_axis("scales", scales, "[groups, out]").mT
    qweight = _with_expert_axis("qweight", qweight, "[in, out/8]")
    if qweight.shape[2] * _NIBBLES_PER_WORD != scale.shape[1] or qweight.shape[1] % 2:
        raise ValueError(
            f"qweight {list(qweight.shape[1:])} and scales {list(scales.shape[-2:])} are not [in, out/8] and "
            "[groups, out]; of AWQ's layouts only 4-bit GEMM is supported, not GEMV, GEMV-fast or Marlin"
        )
    packed = torch.stack([pack_nibbles(by_row("qweight", matrix)).contiguous() for matrix in qweight])
    return _int4(packed, scale, by_row("qzeros", _with_expert_axis("qzeros", qzeros, "[groups, out/8]")), group_size)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor | Sequence[int],
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    group_size: int | None = None,
) -> Int4Weight:
    """compressed-tensors' `pack-quantized` int4, by group or by channel. The arguments have the checkpoint's names.

    Args:
        weight_packed: int32 [out, ceil(in/8)].
        weight_scale: [out, groups].
        weight_shape: [out, in], which tells four-bit codes from others.
        weight_zero_point: int32 [ceil(out/8), groups], if the scheme is asymmetric.
        weight_g_idx, group_size: As `g_idx` and `group_size` are for `from_gptq`.
    """
    rows, columns = torch.as_tensor(weight_shape).flatten()[-2:].tolist()
    packed = _bytes_of("weight_packed", _with_expert_axis("weight_packed", weight_packed, "[out, ceil(in/8)]"))
    _check_four_bits("weight_packed", 2 * packed.shape[2], columns)
    if columns % 2:
        raise ValueError(f"rows of odd width ({columns}) are not supported; int4 packs two columns to a byte")
    zeros = None
    if weight_zero_point is not None:
        words = _with_expert_axis("weight_zero_point", weight_zero_point, "[ceil(out/8), groups]")
        zeros = unpack_nibbles(_bytes_of("weight_zero_point", words.mT)).mT[:, :rows]
    scale = _with_expert_axis("weight_scale", weight_scale, "[out, groups]")
    return _int4(packed[..., : columns // 2], scale, zeros, group_size, weight_g_idx)


def from_sglang_int4(
    packed: Tensor, scale: Tensor, zeros: Tensor | None = None, *, group_size: int | None = None
) -> Int4Weight:
    """The `w1`, `w1_scale` and `w1_zp` of SGLang's XPU `fused_experts`, or its `w2`.

    Args:
        packed: int8 or uint8 [E, out, in/2], low nibble first. Nibbles are two's complement without `zeros`, and
            unsigned with them.
        scale: [E, out, groups].
        zeros: Whole numbers in the shape of `scale`.
    """
    packed = _with_expert_axis("packed", packed, "[out, in/2]")
    if packed.dtype not in (torch.int8, torch.uint8):
        raise TypeError(f"packed must be int8 or uint8, but is {packed.dtype}")
    packed, scale = packed.view(torch.uint8), _with_expert_axis("scale", scale, "[out, groups]")
    if zeros is None:
        return _int4(packed ^ _BOTH_SIGN_BITS, scale, None, group_size)
    zeros = _with_expert_axis("zeros", zeros, "[out, groups]")
    whole = zeros.clamp(0, 0xF).to(torch.uint8)
    if not (whole == zeros).all():
        raise ValueError("fractional zero points, or ones outside 0 to 15, cannot be converted exactly")
    return _int4(packed, scale, whole, group_size)


def from_gpt_oss(blocks: Tensor, scales: Tensor) -> Mxfp4Weight:
    """gpt-oss's MXFP4: `blocks` uint8 [E, out, in/32, 16] and `scales` uint8 [E, out, in/32], sharing their memory.

    Its gate and up rows alternate, so run the result with `Activation("gpt_oss", clamp=7.0, interleaved=True)`.
    """
    if blocks.shape != (*scales.shape, MXFP4_GROUP_SIZE // 2):
        raise ValueError(
            f"blocks must have shape [E, out, in/32, 16] and scales [E, out, in/32], but they have "
            f"{list(blocks.shape)} and {list(scales.shape)}"
        )
    scales = _with_expert_axis("scales", scales, "[out, in/32]")
    return Mxfp4Weight(_with_expert_axis("blocks", blocks.flatten(-2), "[out, in/32, 16]"), scales)


def join_gate_up(gate: _Weight, up: _Weight) -> _Weight:
    """Two [E, I, H] weights as one `w13`. Each keeps its own scales, even where FP8 blocks do not divide I."""
    if not (isinstance(gate, Fp8Weight) and isinstance(up, Fp8Weight)):
        return dataclasses.replace(gate, **_concatenated([gate, up], 1))
    if gate.block is None:
        return dataclasses.replace(gate, **_concatenated([_with_row_scales(gate), _with_row_scales(up)], 1))
    if gate.parts != 1:
        raise ValueError("gate has parts=2, so it holds gate and up already")
    return dataclasses.replace(gate, **_concatenated([gate, up], 1), parts=2)


def stack(experts: Sequence[_Weight]) -> _Weight:
    """Weights of one form, as one weight with all their experts in order."""
    if not experts:
        raise ValueError("experts is empty; stack needs at least one weight")
    return dataclasses.replace(experts[0], **_concatenated(experts, 0))


def _concatenated(weights: Sequence[QuantizedWeight], axis: int) -> dict[str, Any]:
    """Each field of the weights, joined along `axis`."""
    forms = {_form(weight, axis) for weight in weights}
    if len(forms) > 1:
        raise ValueError(f"weights of different forms cannot be joined: {'; '.join(sorted(forms))}")
    fields = [weight.tensors() for weight in weights]
    if any("zeros" in tensors for tensors in fields):
        for tensors in fields:
            tensors.setdefault("zeros", torch.full_like(tensors["scale"], INT4_DEFAULT_ZERO, dtype=torch.uint8))
    return {name: torch.cat([tensors[name] for tensors in fields], axis) for name in fields[0]}


def _with_row_scales(weight: Fp8Weight) -> Fp8Weight:
    """Spells out scales that whole matrices share, so that any two such weights can be joined."""
    if weight.block is not None:
        return weight
    experts, rows, _ = weight.shape
    scale = weight.scale.reshape(experts, -1, 1)
    return Fp8Weight(weight.codes, scale.repeat_interleave(rows // scale.shape[1], 1))


def _form(weight: QuantizedWeight, axis: int) -> str:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"only quantised weights can be joined, not {type(weight).__name__}; use torch.cat")
    shared = slice(1 if axis == 0 else 0, None)
    form = (
        f"{type(weight).__name__} {list(weight.shape[shared])}, scale {list(weight.tensors()['scale'].shape[shared])}"
    )
    if isinstance(weight, Fp8Weight) and weight.block is not None:
        form += f", block {tuple(weight.block)}, parts {weight.parts}"
    return form


def _int4(
    packed: Tensor, scale: Tensor, zeros: Tensor | None, group_size: int | None, g_idx: Tensor | None = None
) -> Int4Weight:
    """Takes tensors that have our axes. A group that we lack is cut into smaller ones that repeat its scale."""
    columns, groups = 2 * packed.shape[2], scale.shape[2]
    size = _group_size(group_size, columns, groups)
    if g_idx is not None:
        in_order = torch.arange(columns, device=g_idx.device) // size
        if g_idx.shape[-1] != columns or not (g_idx == in_order).all():
            raise ValueError(
                "act-order (GPTQ's desc_act, compressed-tensors' actorder='group') cannot be converted exactly: g_idx "
                "scatters each group's columns. Use a checkpoint made without it, or with static groups"
            )
    if zeros is not None and zeros.shape != scale.shape:
        raise ValueError(f"the zero points unpack to {list(zeros.shape)}, but the scales to {list(scale.shape)}")
    if zeros is not None and (zeros == INT4_DEFAULT_ZERO).all():
        zeros = None

    source: Tensor | slice = slice(None)
    if groups > 1:
        piece = max((piece for piece in INT4_GROUP_SIZES if size % piece == 0 and columns % piece == 0), default=None)
        if piece is None:
            raise ValueError(
                f"groups of {size} in rows of {columns} cannot be converted exactly; both must be multiples of "
                f"{INT4_GROUP_SIZES[0]}"
            )
        source = torch.arange(0, columns, piece, device=scale.device) // size
    zeros = None if zeros is None else zeros[..., source].contiguous()
    return Int4Weight(packed.contiguous(), scale[..., source].contiguous(), zeros)


def _group_size(stated: int | None, columns: int, groups: int) -> int:
    if stated is not None:
        size = columns if stated == -1 else stated
        if size < 1 or -(-columns // size) != groups:
            raise ValueError(f"group_size={stated} does not fit rows of {columns} that have {groups} scales")
        return size
    for size in (columns, *INT4_GROUP_SIZES):
        if size * groups == columns:
            return size
    raise ValueError(f"rows of {columns} have {groups} scales, which does not tell the group size; pass group_size")


def _check_four_bits(name: str, nibbles: int, values: int) -> None:
    if nibbles != -(-values // _NIBBLES_PER_WORD) * _NIBBLES_PER_WORD:
        raise ValueError(f"{name} has {4 * nibbles / values:.2g} bits for each value; only 4-bit weights are supported")


def _with_expert_axis(name: str, tensor: Tensor, legend: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {legend}, but is {type(tensor).__name__}")
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} must have shape {legend}, with or without E in front, but has {list(tensor.shape)}")
    return tensor.detach() if tensor.ndim == 3 else tensor.detach()[None]


def _bytes_of(name: str, words: Tensor) -> Tensor:
    """int32 [..., n] as uint8 [..., 4n], lowest byte first."""
    if words.dtype != torch.int32:
        raise TypeError(f"{name} must be int32, but is {words.dtype}")
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
