"""A schema takes no named tuple, so a weight travels as its data, scale, zeros (or factor), format and blocks."""

from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from moe_hal.ops import checks
from moe_hal.ops.plans import View
from moe_hal.weights.formats import FORMAT_TYPES, QuantizedWeight
from moe_hal.weights.operand import Weight, WeightArguments, WeightForRoundedRows
from moe_hal.weights.stored import StoredWeight

_QUANTIZED = StoredWeight, QuantizedWeight  # A module is slow to fail an isinstance().
_PARTS = "", "_scale", "_zeros", "_format", "_blocks"


def weight_schema(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_scale, Tensor? {name}_zeros, str {name}_format, SymInt[] {name}_blocks"


def weight_arguments(name: str, weight: Tensor | QuantizedWeight | StoredWeight) -> WeightArguments:
    if not isinstance(weight, _QUANTIZED):
        return checks.autocast(name, weight) if _is_any_autocast_enabled() else weight, None, None, "dense", (0, 0, 1)
    arguments: Any = weight.arguments()
    if is_grad_enabled() and (arguments[0].requires_grad or arguments[1].requires_grad):
        # Codes and scales are frozen, even if they came from parameters.
        return arguments[0].detach(), arguments[1].detach(), *arguments[2:]
    return arguments  # type: ignore[no-any-return]


def kept_weight(kept: Any, name: str) -> WeightArguments:
    """The five arguments among what a backward has kept."""
    data, scale, zeros, format, blocks = (getattr(kept, name + part) for part in _PARTS)
    return data, scale, zeros, format, tuple(blocks)


def is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(-2) == 1 and weight.stride(-1) != 1)


def as_weight(name: str, arguments: Any, legend: str, sizes: checks.Sizes, x: Tensor, rounding: bool) -> Weight:
    data, scale, zeros, format, blocks = arguments
    if format == "dense":
        if isinstance(data, Tensor) and data.element_size() == 1:
            types = ", ".join(each.__name__ for each in FORMAT_TYPES.values())
            raise TypeError(f"{name} is {data.dtype}; give codes their scales in an {types}")
        checks.check_floats(name, data, legend, sizes, x, same_type=True)
        return Weight(format, data)
    checks.check_tensor(name, data, legend, None, x)
    if format not in FORMAT_TYPES:
        raise ValueError(f"{name} has the format {format!r}, which this release lacks; upgrade moe-hal")
    try:
        quantized = FORMAT_TYPES[format].from_parts(data, scale, zeros, blocks, check=data.numel() > 0)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    checks.check_shape(name, quantized.shape, legend, sizes)
    operand = quantized.operand()
    codes, grid = _as_given(operand.data, data), _as_given(operand.scale, scale)
    same_tensors = codes is not None and grid is not None and operand.zeros is zeros
    if not same_tensors or (data.numel() and blocks[0] and blocks != operand[4:]):
        raise TypeError(f"{name} does not hold {format} in the form that this call was traced with")
    return (WeightForRoundedRows if rounding else Weight)._make((format, codes, grid, *operand[3:]))


def _as_given(needed: Any, given: Tensor) -> Tensor | View | None:
    """How a plan gets `needed` from its argument, if it can. A layer holds what is int8 or float8 as bytes."""
    if given.dtype is torch.uint8 and needed.dtype is not torch.uint8:
        return View(given, methodcaller("view", needed.dtype))
    return given if needed is given else None


def as_bias(name: str, bias: Tensor | None, legend: str, sizes: checks.Sizes, x: Tensor) -> Tensor | checks.Cast | None:
    return None if bias is None else as_any_floats(name, bias, legend, sizes, x)


def as_any_floats(name: str, tensor: Tensor, legend: str, sizes: checks.Sizes, x: Tensor) -> Tensor | checks.Cast:
    """Kernels read every float type but float64 in place."""
    checks.check_floats(name, tensor, legend, sizes, x)
    return checks.Cast(name, tensor, torch.float32) if tensor.dtype == torch.float64 != x.dtype else tensor
