"""Works out one matrix's form from its tensors and the settings that apply to it, and converts it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from moe_hal.weights.convert import floats, integers
from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.convert.integer_codes import IntegerCodes, groups_fit
from moe_hal.weights.convert.words import WORD_BITS, bits_for
from moe_hal.weights.foreign.layouts import StoredMatrix
from moe_hal.weights.foreign.schemes import FETCH_AGAIN, USE_ANOTHER_RELEASE, Scheme, Settings
from moe_hal.weights.formats import QuantizedWeight

Matrix = Tensor | QuantizedWeight | IntegerCodes
Parts = dict[str, Tensor]
_Choice = TypeVar("_Choice")


class _UnsupportedError(ValueError):
    """The checkpoint may well be sound."""


def read_matrix(
    stored: StoredMatrix,
    tensors: Mapping[str, Tensor],
    settings: Settings,
    shape: Sequence[int] | None = None,
    transposed: bool = False,
) -> Matrix:
    """As [E, out, in]: floats, one of our weights, or integers whose `weight()` is one if a type holds them.

    Args:
        tensors: Only this matrix's are read.
        shape: [E, out, in], if the model's is known.
        transposed: Its floats would be stored as [E, in, out].
    """
    stored.check()
    parts = {part: tensors[key] for part, key in stored.keys.items()}
    # Saving may reorder GPTQ's rules. Its scales and zero points bear each other out, so any scheme that fits will do.
    second_choices = settings.schemes if stored.layout == "qweight" else settings.unclaimed
    schemes = _Schemes(settings.schemes_for(stored.module), second_choices)
    try:
        matrix = _read(stored, parts, schemes, None if shape is None else shape[-1], transposed)
        if shape is not None and (found := shape_of(matrix)) != tuple(shape):
            raise ValueError(f"it holds [E, out, in] = {list(found)}, but the config needs {list(shape)}")
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        listed = ", ".join(
            f"{key.rpartition('.')[2]} {str(parts[part].dtype).removeprefix('torch.')} {list(parts[part].shape)}"
            for part, key in stored.keys.items()
        )
        step = USE_ANOTHER_RELEASE if isinstance(error, _UnsupportedError) else FETCH_AGAIN
        raise ValueError(f"cannot load {stored.name} ({listed}): {error}. {step}") from error
    return matrix


def read_floats(
    stored: StoredMatrix,
    tensors: Mapping[str, Tensor],
    settings: Settings,
    dtype: torch.dtype,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """The tensor that a float checkpoint would have, in `shape` if that is known."""
    matrix = read_matrix(stored, tensors, settings, None if shape is None else (1, 1, *shape)[-3:])
    values = as_floats(matrix, dtype)
    return values.squeeze(0) if shape is None else values.reshape(tuple(shape))


def as_floats(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix.dequantize(dtype)


def as_weight(name: str, matrix: Matrix) -> QuantizedWeight:
    if isinstance(matrix, Tensor):
        raise NoExactFormError(f"{name} is not quantised")
    try:
        return matrix.weight() if isinstance(matrix, IntegerCodes) else matrix
    except NoExactFormError as error:
        raise NoExactFormError(f"in {name}, {error}") from error


def check_floats(key: str, tensor: Tensor, advice: str = "") -> None:
    """Codes that were cast to floats would be taken for the weights."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        raise ValueError(f"{key} holds {tensor.dtype} codes, but has no scales in a layout that is supported{advice}")


@dataclass(frozen=True)
class _Schemes:
    applying: Sequence[Scheme]
    second_choices: Sequence[Scheme]

    def fitting(self, fits: Callable[[Scheme], object]) -> list[Scheme]:
        return list(filter(fits, self.applying)) or list(filter(fits, self.second_choices))


def _only(setting: str, choices: set[_Choice]) -> _Choice:
    if len(choices) > 1:
        raise ValueError(f"the config does not say which {setting} it has: {', '.join(sorted(map(str, choices)))}")
    return next(iter(choices))


def shape_of(matrix: Matrix) -> tuple[int, ...]:
    return (*matrix.codes.shape[:2], matrix.columns) if isinstance(matrix, IntegerCodes) else tuple(matrix.shape)


def _read(stored: StoredMatrix, parts: Parts, schemes: _Schemes, columns: int | None, transposed: bool) -> Matrix:
    layout = stored.layout
    if transposed and layout != "blocks":  # gpt-oss's blocks are stored by output row, however its floats are.
        parts, schemes = _turned(layout, parts, schemes)
    codes = parts[layout]
    if not stored.is_quantized:
        check_floats("it", codes)
        return codes if codes.ndim == 3 else codes[None]
    check_scales(parts)
    if layout == "blocks":
        return floats.from_gpt_oss(codes, parts["scale"])
    if layout == "qweight":
        return _read_words(parts, schemes)
    if codes.dtype == torch.int32 and layout == "packed":
        return _read_packed(parts, schemes, columns)
    if codes.dtype == torch.int8 and not _is_fp4(codes, parts["scale"], columns):
        return _read_int8(parts, schemes)
    if "g_idx" in parts or ("zeros" in parts and parts["zeros"].float().any()):
        raise _UnsupportedError("float codes with zero points or act-order are not supported")
    if codes.dtype in floats.FP4_PAIR_TYPES:
        return _read_fp4(codes, parts)
    if codes.element_size() > 1:
        raise ValueError("it has scales, but its codes have been cast to another type")
    if codes.dtype != torch.float8_e4m3fn or parts.keys() & {"factor", "divisor"}:
        raise _UnsupportedError("FP8 is supported only as float8_e4m3fn, with one level of scales")
    return _read_fp8(codes, parts["scale"], schemes)


def _turned(layout: str, parts: Parts, schemes: _Schemes) -> tuple[Parts, _Schemes]:
    """Codes and their grids lie as the floats did."""
    if layout != "codes":
        raise _UnsupportedError("it is packed and stored transposed, so its groups do not lie along its inputs")
    axes = parts["codes"].ndim
    turned = {part: each.mT if each.ndim == axes and part != "factor" else each for part, each in parts.items()}
    if any(scheme.by_output for scheme in schemes.applying):  # FBGEMM turns those of Llama 4's gate and up only.
        turned["scale"] = parts["scale"].reshape(*turned["codes"].shape[:-1], 1)
    if parts["codes"].dtype in floats.FP4_PAIR_TYPES:
        turned = {part: each.contiguous() for part, each in turned.items()}

    def turn(schemes: Sequence[Scheme]) -> list[Scheme]:
        return [replace(each, block=each.block[::-1]) if each.block else each for each in schemes]

    return turned, _Schemes(turn(schemes.applying), turn(schemes.second_choices))


def check_scales(parts: Parts) -> None:
    for scale in (parts[part] for part in ("scale", "factor") if part in parts):
        values = floats.powers_of_two(scale) if scale.dtype in floats.EXPONENT_TYPES else scale.float()
        if not values.isfinite().all():
            raise ValueError("its scales hold NaN or infinity")
    if "divisor" in parts and parts["divisor"].float().isnan().any():
        raise ValueError("its global scale is NaN")


def _is_fp4(codes: Tensor, scale: Tensor, columns: int | None) -> bool:
    """DeepSeek-V4 keeps pairs of FP4 codes in int8."""
    return columns == 2 * codes.shape[-1] or scale.element_size() == 1


def _read_fp4(codes: Tensor, parts: Parts) -> QuantizedWeight:
    if "factor" in parts and "divisor" in parts:
        raise ValueError("it has two global scales")
    if "factor" in parts:
        return floats.from_modelopt_nvfp4(codes, parts["scale"], parts["factor"])
    if "divisor" in parts:
        return floats.from_compressed_tensors_nvfp4(codes, parts["scale"], parts["divisor"])
    if parts["scale"].dtype == torch.float8_e4m3fn:
        raise ValueError("it is NVFP4, but its weight_scale_2 or weight_global_scale is missing")
    return floats.from_mxfp4(codes, parts["scale"])


def _read_fp8(codes: Tensor, scale: Tensor, schemes: _Schemes) -> QuantizedWeight:
    rows, columns = codes.shape[-2:]
    if scale.ndim == codes.ndim + 2:  # ModelOpt keeps an axis of 1 for each side of a block.
        scale = scale.squeeze((-3, -1))
    by_groups = {scheme.block and scheme.block[0] for scheme in schemes.applying} == {1}
    if scale.ndim < codes.ndim or (scale.shape[-2:] in ((rows, 1), (1, columns)) and not by_groups):
        return floats.from_fp8(codes, scale, block=None)

    def fits(block: tuple[int, int] | None) -> bool:
        height, width = block or (rows, columns)
        return scale.shape[-2:] == (-(-rows // height), -(-columns // width))

    if fitting := schemes.fitting(lambda scheme: scheme.bits is None and fits(scheme.block)):
        blocks = {None if scale.shape[-2:] == (1, 1) else scheme.block for scheme in fitting}
        return floats.from_fp8(codes, scale.contiguous(), block=_only("block", blocks))
    if scale.dtype in floats.EXPONENT_TYPES and fits(floats.MX_BLOCK):
        return floats.from_mxfp8(codes, scale.contiguous())
    stated = sorted({scheme.block for scheme in schemes.applying if scheme.block})
    raise ValueError(f"its FP8 scales are not by matrix, row or column, nor in the config's blocks {stated}")


def _read_words(parts: Parts, schemes: _Schemes) -> IntegerCodes:
    qweight, scale, zeros = parts["qweight"], parts["scale"], parts["zeros"]
    packings = {scheme.packing for scheme in schemes.fitting(lambda scheme: scheme.packing)}
    if not packings:
        raise ValueError("it is packed as by GPTQ or AWQ, but the config names neither")
    if (packing := _only("packing", packings)) == "awq":
        return _settle(integers.read_awq(qweight, scale, zeros, None), 4, schemes)
    bits = bits_for("qzeros", zeros.shape[-1], scale.shape[-1])
    codes = _settle(integers.read_gptq(qweight, scale, zeros, parts.get("g_idx"), str(packing), None), bits, schemes)
    # Only the config tells GPTQ's two formats apart, but in the wrong one, symmetric zero points are all off by one.
    middle = 1 << bits - 1 if bits <= 4 else 0
    offset = 1 if packing == "gptq" else -1
    if all(scheme.symmetric for scheme in schemes.applying) and (codes.zeros == middle + offset).all():
        other = "gptq_v2" if packing == "gptq" else "gptq"
        raise ValueError(f"its zero points are those of checkpoint_format {other!r}, but the config says {packing!r}")
    return codes


def _read_packed(parts: Parts, schemes: _Schemes, columns: int | None) -> IntegerCodes:
    packed = parts["packed"]
    if "divisor" in parts:
        raise _UnsupportedError("integers with a global scale are not supported")
    if "shape" in parts:
        columns = int(parts["shape"].flatten()[-1])
    elif columns is None:
        widths = {scheme.bits for scheme in schemes.fitting(lambda scheme: scheme.bits) if scheme.bits}
        columns = packed.shape[-1] * WORD_BITS // _only("bits", widths or {4})
    codes = integers.read_packed(packed, parts["scale"], columns, parts.get("zeros"), parts.get("g_idx"), None)
    return _settle(codes, bits_for("its codes", packed.shape[-1], columns), schemes, "zeros" in parts)


def _read_int8(parts: Parts, schemes: _Schemes) -> IntegerCodes:
    codes, grids = parts["codes"], [parts["scale"], parts.get("zeros")]
    if parts.keys() & {"factor", "divisor"}:
        raise _UnsupportedError("integers with a global scale are not supported")
    rows, row_blocks = codes.shape[-2], parts["scale"].shape[-2] if parts["scale"].ndim == codes.ndim else None
    if fitting := schemes.fitting(lambda each: each.bits and each.block and -(-rows // each.block[0]) == row_blocks):
        height = _only("block", {scheme.block[0] for scheme in fitting if scheme.block})
        grids = [None if grid is None else grid.repeat_interleave(height, -2)[..., :rows, :] for grid in grids]
    scale, zeros = grids
    assert scale is not None
    return _settle(integers.read_int8(codes, scale, zeros, parts.get("g_idx"), None), None, schemes, zeros is not None)


def _settle(codes: IntegerCodes, bits: int | None, schemes: _Schemes, has_zeros: bool = True) -> IntegerCodes:
    """Takes the group size from the scheme that fits, and holds the tensors to all else that it says."""
    columns, groups = codes.columns, codes.scale.shape[2]

    def fits(scheme: Scheme) -> bool:
        sized = scheme.group_size is None or groups_fit(scheme.group_size, columns, groups)
        return scheme.bits is not None and bits in (None, scheme.bits) and sized

    if not (fitting := schemes.fitting(fits)):
        raise ValueError(f"int{bits or 8} with {groups} scales for a row of {columns} fits no scheme in the config")
    if not has_zeros and all(scheme.symmetric is False for scheme in fitting):
        raise ValueError("its zero points are missing, though the config says that the scheme is asymmetric")
    if codes.g_idx is None and groups > 1 and all(scheme.act_order for scheme in fitting):
        raise ValueError("its g_idx is missing, though the config says that it has act-order")
    sizes = {None if groups == 1 else scheme.group_size for scheme in fitting}
    settled = replace(codes, group_size=_only("group size", sizes))
    settled.check_groups()
    return settled
