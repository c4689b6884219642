"""Brings unlike weights to one form that holds all their values."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.convert.floats import powers_of_two
from moe_hal.weights.convert.joining import form_of
from moe_hal.weights.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight

# The largest power of two that an e4m3 scale holds.
_TOP_NVFP4_SCALE = 256.0


def common_form(weights: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
    """The same values in one form, so that `stack` and `join_gate_up` take them. The matrices must have one shape.

    Groups and blocks are cut to the finest. Where formats differ, codes move to the narrowest that holds them all.

    Raises:
        ValueError: No format does.
    """
    if len({form_of(weight) for weight in weights}) <= 1:
        return list(weights)
    if len(shapes := {tuple(weight.shape[1:]) for weight in weights}) > 1:
        raise ValueError(f"matrices of different shapes have no common form: {sorted(shapes)}")
    formats = {weight.format for weight in weights}
    for held, convert in _COMMON_FORMS:
        if formats <= held:
            return list(convert(weights))
    raise NoExactFormError(f"no format holds {' and '.join(sorted(formats))} exactly")


def _as_int4(weights: Sequence[QuantizedWeight]) -> Sequence[QuantizedWeight]:
    groups = _most_groups(weights)
    return [
        Int4Weight(each.packed, _cut(each.scale, groups), None if each.zeros is None else _cut(each.zeros, groups))
        for each in weights
        if isinstance(each, Int4Weight)
    ]


def _as_nvfp4(weights: Sequence[QuantizedWeight]) -> Sequence[QuantizedWeight]:
    return [_mxfp4_as_nvfp4(weight) if isinstance(weight, Mxfp4Weight) else weight for weight in weights]


def _mxfp4_as_nvfp4(weight: Mxfp4Weight) -> Nvfp4Weight:
    powers = powers_of_two(weight.scale).float()
    factor = powers.amax((1, 2), keepdim=True) / _TOP_NVFP4_SCALE
    scale = (powers / factor).to(torch.float8_e4m3fn)
    if not torch.equal(scale.float() * factor, powers):
        raise NoExactFormError("its MXFP4 scales span a wider range than NVFP4's can")
    return Nvfp4Weight(weight.packed, _cut(scale, 2 * scale.shape[2]), factor.flatten())


def _as_int8(weights: Sequence[QuantizedWeight]) -> Sequence[QuantizedWeight]:
    def convert(weight: QuantizedWeight, groups: int) -> Int8Weight:
        codes, scale = _codes_and_scale(weight)
        if isinstance(weight, Mxfp4Weight):  # Its codes are halves.
            codes, scale = codes * 2, scale.float() / 2
        return Int8Weight(codes.to(torch.int8), _cut(scale, groups))

    groups = _most_groups(weights)
    return [convert(weight, groups) for weight in weights]


def _as_fp8(weights: Sequence[QuantizedWeight]) -> Sequence[QuantizedWeight]:
    """e4m3 holds every FP4 code, and every integer up to 16."""
    _, rows, columns = weights[0].shape
    operands = [weight.operand() for weight in weights]
    heights = [math.gcd(each.block_rows, rows // 2) if each.parts == 2 else each.block_rows for each in operands]
    block = _finest(heights, rows), _finest([each.block_columns for each in operands], columns)
    converted = []
    for weight, operand in zip(weights, operands, strict=True):
        codes, scale = _codes_and_scale(weight)
        run = rows // operand.parts
        first_rows = torch.arange(0, rows, block[0], device=weight.device)
        row_blocks = first_rows // run * (scale.shape[1] // operand.parts) + first_rows % run // operand.block_rows
        column_blocks = torch.arange(0, columns, block[1], device=weight.device) // operand.block_columns
        converted.append(Fp8Weight(codes.to(torch.float8_e4m3fn), scale[:, row_blocks][..., column_blocks], block))
    return converted


def _finest(sizes: list[int], whole: int) -> int:
    return math.gcd(*(size for size in sizes if size < whole)) or whole


def _codes_and_scale(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """A number for each element, less any zero point, and [E, row blocks, column blocks] of floats."""
    operand = weight.operand()
    assert operand.scale is not None
    if weight.packing == 1:
        return operand.data, operand.scale
    pairs = zip(operand.data, operand.scale, strict=True)
    codes = torch.stack([weight.decode(packed, scale, torch.float32)[0] for packed, scale in pairs])
    if isinstance(weight, Int4Weight):
        return codes - (
            weight.default_zero if weight.zeros is None else _cut(weight.zeros, codes.shape[2])
        ), weight.scale
    return codes, powers_of_two(operand.scale)


def _most_groups(weights: Sequence[QuantizedWeight]) -> int:
    return max(weight.tensors()["scale"].shape[2] for weight in weights)


def _cut(grid: Tensor, groups: int) -> Tensor:
    return grid[..., None].expand(-1, -1, -1, groups // grid.shape[2]).flatten(2).contiguous()


# The formats that each common one holds, narrowest first.
_COMMON_FORMS: list[tuple[set[str], Callable[[Sequence[QuantizedWeight]], Sequence[QuantizedWeight]]]] = [
    ({"int4"}, _as_int4),
    ({"nvfp4", "mxfp4"}, _as_nvfp4),
    ({"int8", "int4", "mxfp4"}, _as_int8),
    ({"fp8", "int4", "mxfp4"}, _as_fp8),
]
