"""A quantised weight as part of a module, and its form in a `state_dict`.

That form is a promise: every later release reads what this one writes. A change to it takes a new version number, and
keeps the reader of each earlier one. docs/quantization.md describes it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.weights.formats import FORMAT_TYPES, QuantizedWeight

STORED_VERSION = 1

_DESCRIPTORS = {descriptor.number: descriptor for descriptor in FORMAT_TYPES.values()}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class StoredWeight(nn.Module):
    """Takes the place of an [E, out, in] parameter. It moves between devices with its module, and ignores casts.

    Attributes:
        codes: uint8, for FP8 too, so that code which casts every float tensor passes them by.
        layout: int64 [5]: version, format, block rows, block columns and parts. The block is 0 by 0 if there is none.
    """

    codes: Tensor
    scale: Tensor
    zeros: Tensor | None
    layout: Tensor

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        operand = weight.operand()
        self.format, self.shape = operand.format, weight.shape
        # Forward reads this copy, since reading a tensor would wait for the device.
        self._layout = (STORED_VERSION, weight.number, *weight.blocks)
        self.register_buffer("codes", operand.data.detach().view(torch.uint8))
        self.register_buffer("scale", weight.tensors()["scale"].detach())
        self.register_buffer("zeros", operand.zeros)
        self.register_buffer("layout", torch.tensor(self._layout, device=weight.device))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def unwrap(self) -> QuantizedWeight:
        """The weight as operators take it, sharing this module's memory."""
        return _assemble(self._layout, self.codes, self.scale, self.zeros)

    def has_form_of(self, other: StoredWeight) -> bool:
        """Whether `other`'s tensors can be copied into these unchanged."""
        mine, theirs = ([(name, t.shape, t.dtype) for name, t in stored.named_buffers()] for stored in (self, other))
        return mine == theirs and self._layout == other._layout

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeight:
        def keeping_type(tensor: Tensor) -> Tensor:
            # Casts leave integers alone, all but `Module.type`.
            bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
            moved = fn(bits)
            if moved is bits:  # Under inference_mode, a view of another type would be an inference tensor.
                return tensor
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        self.codes, self.scale = keeping_type(self.codes), keeping_type(self.scale)
        self.zeros = None if self.zeros is None else keeping_type(self.zeros)
        if self.layout.device != self.device:
            self.layout = torch.tensor(self._layout, device=self.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Kernels take any strides, but safetensors does not.
        destination.update({prefix + name: tensor.contiguous() for name, tensor in self.named_buffers()})

    def extra_repr(self) -> str:
        return f"{self.format}, {list(self.shape)}"


def unwrap(weight: Tensor | StoredWeight) -> Tensor | QuantizedWeight:
    """A module's weight, dense or quantised, as operators take it."""
    return weight.unwrap() if isinstance(weight, StoredWeight) else weight


def replace_weight(module: nn.Module, name: str, weight: nn.Parameter | StoredWeight) -> None:
    # Torch does not let a module take a parameter's name while the parameter is there.
    delattr(module, name)
    setattr(module, name, weight)


def read_stored(tensors: Mapping[str, Tensor], name: str) -> QuantizedWeight:
    """The weight that a `state_dict` holds under `name`, sharing its memory."""
    for part in ("layout", "codes", "scale"):
        if f"{name}.{part}" not in tensors:
            raise ValueError(f"{name}.{part} is missing; a quantised weight is stored as layout, codes and scale")
    layout = tensors[f"{name}.layout"]
    numbers = tuple(int(number) for number in layout.flatten().tolist())
    if numbers and numbers[0] > STORED_VERSION:
        raise ValueError(
            f"{name} is stored in version {numbers[0]}, but this release reads up to {STORED_VERSION}; upgrade moe-hal"
        )
    if layout.is_floating_point() or len(numbers) != 5 or numbers[0] < 1 or numbers[1] not in _DESCRIPTORS:
        raise ValueError(f"{name}.layout must be 5 integers that begin with a version and a format, but is {layout}")
    codes = tensors[f"{name}.codes"]
    if codes.dtype != torch.uint8:
        raise ValueError(f"{name}.codes must be uint8, but is {codes.dtype}; do not cast a quantised state_dict")
    try:
        return _assemble(numbers, codes, tensors[f"{name}.scale"], tensors.get(f"{name}.zeros"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error


def _assemble(layout: tuple[int, ...], codes: Tensor, scale: Tensor, zeros: Tensor | None) -> QuantizedWeight:
    _, number, block_rows, block_columns, parts = layout
    return _DESCRIPTORS[number].from_parts(codes, scale, zeros, (block_rows, block_columns, parts))
