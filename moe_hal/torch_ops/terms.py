"""Holds an op's tensors to the terms of the kernel contract.

The public operators have seen to this already, but an exported program keeps only the conversions that its example
input needed, and may then be called with other strides or types. Native kernels would misread those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_hal.reference.formulas import sum_dtype

# Takes an argument's name, its value and the op's first argument, and gives the value for the kernel.
Term = Callable[[str, Tensor, Tensor], Tensor]


def _contiguous(*dtypes: torch.dtype) -> Term:
    def term(name: str, tensor: Tensor, first: Tensor) -> Tensor:
        if tensor.dtype not in dtypes:
            raise _traced_otherwise(name, tensor.dtype, " or ".join(map(str, dtypes)))
        return tensor.contiguous()

    return term


def _wide(name: str, tensor: Tensor, first: Tensor) -> Tensor:
    dtype = sum_dtype(first.dtype)
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _like_first_unless_codes(name: str, tensor: Tensor, first: Tensor) -> Tensor:
    if tensor.dtype != first.dtype and tensor.element_size() > 1:
        raise _traced_otherwise(name, tensor.dtype, f"{first.dtype}, like the input")
    return tensor


_TERMS: dict[str, Term] = {
    **dict.fromkeys(("ids", "replay"), _contiguous(torch.int32, torch.int64)),
    **dict.fromkeys(("slots", "offsets", "routes", "expert_map"), _contiguous(torch.int32)),
    **dict.fromkeys(("weights", "choice_bias"), _wide),
    **dict.fromkeys(("weight", "w13", "w2"), _like_first_unless_codes),
    "mask": _contiguous(torch.bool),
    "counts": lambda name, tensor, first: tensor.contiguous(),
}


class Terms:
    """The terms of one op, which follow from its arguments' names."""

    def __init__(self, schema: Any) -> None:
        self._tensors = [
            (place, argument.name, _TERMS.get(argument.name))
            for place, argument in enumerate(schema.arguments)
            if "Tensor" in str(argument.type)
        ]

    def apply(self, inputs: list[Any]) -> bool:
        """Mends `inputs` in place, or raises. Returns whether any of them is empty."""
        first, any_empty = inputs[0], False
        device = first.device
        for place, name, term in self._tensors:
            tensor = inputs[place]
            if tensor is None:
                continue
            if tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}; move it there")
            if term is not None:
                inputs[place] = term(name, tensor, first)
            any_empty = any_empty or tensor.numel() == 0
        return any_empty


def _traced_otherwise(name: str, found: torch.dtype, wanted: str) -> TypeError:
    return TypeError(f"{name} is {found}, but must be {wanted}; give an exported program the types it was traced with")
