"""Runs a host function once, on tensors that have a layout and no memory, to learn what it launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_hal_cuda.target import Card, Launch

# Triton compiles one kernel for addresses that are multiples of this, and another for the rest.
ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Layout:
    """All that a host function may know of a tensor. `misalignment` is its address modulo `ALIGNMENT`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int

    def stand_in(self) -> Tensor:
        """A meta tensor, whose `data_ptr` is its offset in bytes."""
        offset = self.misalignment // self.dtype.itemsize
        last = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(offset + last + 1, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, offset)


def signature_of(argument: Any) -> Any:
    """A hashable form of a kernel's argument. A tuple keeps its class, in which a `Weight` carries a permission."""
    if isinstance(argument, Tensor):
        return Layout(argument.shape, argument.stride(), argument.dtype, argument.data_ptr() % ALIGNMENT)
    if isinstance(argument, tuple):
        return type(argument), *map(signature_of, argument)
    return argument


class Recording:
    """The `Target` that host functions get.

    Attributes:
        tensors: The stand-ins for the kernel's tensors, in the order of their addresses, and then the scratch.
        scratch_bytes: The size of each piece of scratch.
        declined: Whether the function returned `NotImplemented`.
    """

    def __init__(self, function: Callable[..., object], signature: Any, card: Card) -> None:
        self.card = card
        self.launches: list[Launch] = []
        self.tensors: list[Tensor] = []
        self.scratch_bytes: list[int] = []
        self.declined = function(self, *self._stand_ins(signature)) is NotImplemented
        self._numbers = {tensor.untyped_storage(): number for number, tensor in enumerate(self.tensors)}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        scratch = torch.empty(shape, dtype=dtype, device="meta")
        self.tensors.append(scratch)
        self.scratch_bytes.append(scratch.nbytes)
        return scratch

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        if any(isinstance(option, Tensor) for option in options.values()):
            raise TypeError(f"pass the tensors of {kernel.fn.__name__} by position, or they would not be replaced")
        self.launches.append(Launch(kernel, grid, arguments, options))

    def locate(self, view: Tensor) -> tuple[int, int]:
        """Which of `tensors` this is a view of, and how many bytes further on it starts."""
        number = self._numbers.get(view.untyped_storage())
        if number is None:
            raise TypeError("a kernel may only be given views of the call's tensors, and of those from `target.empty`")
        return number, view.data_ptr() - self.tensors[number].data_ptr()

    def _stand_ins(self, signature: Any) -> Any:
        if isinstance(signature, Layout):
            self.tensors.append(signature.stand_in())
            return self.tensors[-1]
        if isinstance(signature, tuple):
            return tuple.__new__(signature[0], [self._stand_ins(each) for each in signature[1:]])
        return signature
