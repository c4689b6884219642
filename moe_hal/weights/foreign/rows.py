"""Cuts and joins a checkpoint's matrices by rows, as a model that splits or fuses its projections needs."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moe_hal.weights.convert import common_form, stack
from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.foreign.reading import Matrix, as_floats, as_weight
from moe_hal.weights.formats import Fp8Weight, QuantizedWeight


def take_rows(
    matrices: Mapping[str, Matrix], rows: Tensor, dtype: torch.dtype, on_floats: Callable[[str], None]
) -> QuantizedWeight | Tensor:
    """[1, len(rows), in], quantised if one form holds those rows exactly.

    Args:
        matrices: Each [1, out, in], by name. Their rows are counted on from one to the next.
        on_floats: Is told why, if they had to become floats of `dtype`.
    """
    try:
        weights = [as_weight(name, matrix) for name, matrix in matrices.items()]
        if len({weight.shape for weight in weights}) > 1:
            raise NoExactFormError("it joins matrices of different sizes")
        whole = weights[0] if len(weights) == 1 else stack(common_form(weights))
        taken = _fp8_rows(whole, rows) if isinstance(whole, Fp8Weight) else _rows_with_own_scales(whole, rows)
        if taken.nbytes > max(sum(weight.nbytes for weight in weights), taken.shape.numel() * dtype.itemsize):
            raise NoExactFormError("its rows' scales lie so differently that one form would be larger than floats")
    except NoExactFormError as error:
        on_floats(str(error))
        return torch.cat([as_floats(matrix, dtype) for matrix in matrices.values()], 1)[:, rows]
    return taken


def _rows_with_own_scales(whole: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    parts = {name: _take(part, rows) for name, part in whole.tensors().items() if name != "factor"}
    if (factor := whole.tensors().get("factor")) is not None:
        parts["factor"] = _one_or_two(factor.flatten()[rows // (whole.shape[:2].numel() // factor.numel())])
    return dataclasses.replace(whole, **parts)


def _one_or_two(factors: Tensor) -> Tensor:
    """From a factor for each row, one for the matrix, or one for each half of its rows."""
    if (factors == factors[0]).all():
        return factors[:1].clone()
    if len(factors) % 2 or ((halves := factors.view(2, -1)) != halves[:, :1]).any():
        raise NoExactFormError("its rows come from NVFP4 matrices with different global scales")
    return halves[None, :, 0].clone()


def _fp8_rows(whole: Fp8Weight, rows: Tensor) -> Fp8Weight:
    """Blocks that the cut goes through give each of their rows a scale."""
    _, codes, scale, _, height, width, parts = whole.operand()
    assert scale is not None
    run = codes.shape[1] // parts
    blocks = rows // run * (scale.shape[1] // parts) + rows % run // height
    if not torch.equal(blocks[::height].repeat_interleave(height)[: len(rows)], blocks):
        height = 1
    by_row = height == 1 and scale.shape[2] == 1
    return Fp8Weight(_take(codes, rows), _take(scale, blocks[::height]), None if by_row else (height, width))


def _take(part: Tensor, rows: Tensor) -> Tensor:
    return part.flatten(0, 1).index_select(0, rows)[None]
