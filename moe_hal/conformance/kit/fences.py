"""Memory that shows what a kernel did to it: dirty inside, with a guard region on each side.

Both fills repeat one 16-bit pattern that reads as NaN in every float type, and as an impossible index. So a result
that took anything from outside an input, or from memory that nothing wrote, is visibly wrong.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

GUARD_BYTES = 4096
GUARD = 0xFFF3 - 2**16
NAN_DIRT = 0xFFF5 - 2**16
# A maximum or a comparison can swallow NaN, so a repeated run starts from large finite numbers instead.
FINITE_DIRT = 0x5A5A

_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Region(NamedTuple):
    name: str
    memory: Tensor
    original: Tensor | None


class Fences:
    """Hands out guarded tensors, and later checks them all."""

    def __init__(self, dirt: int = NAN_DIRT) -> None:
        self._dirt = dirt
        self._regions: list[_Region] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An allocator for `moe_hal.backend.empty`."""
        memory = _guarded(math.prod(shape) * dtype.itemsize, self._dirt, device)
        self._regions.append(_Region(f"an output or scratch tensor ({dtype}, {list(shape)})", memory, None))
        return _inside(memory, torch.empty(shape, dtype=dtype, device="meta"))

    def place(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        """A guarded copy of an input on `device`, with the same strides, alignment and gaps."""
        original = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        memory = _guarded(len(original), GUARD, device)
        memory[GUARD_BYTES:-GUARD_BYTES] = original
        self._regions.append(_Region(f"the input {name}", memory, original))
        return _inside(memory, tensor)

    def check(self) -> None:
        """Fails if a guard or an input has changed."""
        intact = _filled(GUARD_BYTES + 1, GUARD, torch.device("cpu"))
        for name, memory, original in self._regions:
            if not torch.equal(memory[:GUARD_BYTES].cpu(), intact[:-1]):
                raise AssertionError(f"a kernel wrote before the start of {name}")
            if not torch.equal(memory[-GUARD_BYTES:].cpu(), intact[len(memory) % 2 :][:GUARD_BYTES]):
                raise AssertionError(f"a kernel wrote past the end of {name}")
            if original is not None and not _same_bytes(memory[GUARD_BYTES:-GUARD_BYTES].cpu(), original):
                raise AssertionError(f"a kernel changed {name}")


def check_written(name: str, result: Tensor) -> None:
    """Fails if an element of `result` still holds `NAN_DIRT`."""
    dirt = bits(_filled(8, NAN_DIRT, result.device).view(result.dtype))[0]
    if result.element_size() > 1 and (dirty := bits(result) == dirt).any():
        raise AssertionError(
            f"{name}{dirty.nonzero()[0].tolist()} was never written, or comes from scratch that never was "
            f"({int(dirty.sum())} of {dirty.numel()} elements)"
        )


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_SAME_SIZE_INTEGER[tensor.element_size()])


def _inside(memory: Tensor, like: Tensor) -> Tensor:
    """A tensor between the guards, laid out as `like` is in its own storage. To autograd it is no view."""
    start = GUARD_BYTES // like.element_size() + like.storage_offset()
    tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), start, like.shape, like.stride())


def _same_bytes(left: Tensor, right: Tensor) -> bool:
    word = torch.int64 if len(left) % 8 == 0 and len(left) else torch.uint8
    return torch.equal(left.view(word), right.view(word))


def _filled(size: int, pattern: int, device: torch.device) -> Tensor:
    return torch.full(((size + 1) // 2,), pattern, dtype=torch.int16, device=device).view(torch.uint8)[:size]


def _guarded(size: int, fill: int, device: torch.device) -> Tensor:
    memory = _filled(size + 2 * GUARD_BYTES, fill, device)
    guard = _filled(GUARD_BYTES + 1, GUARD, device)
    memory[:GUARD_BYTES] = guard[:-1]
    memory[-GUARD_BYTES:] = guard[size % 2 :][:GUARD_BYTES]
    return memory
