"""The one source of kernels' outputs and scratch, so that the conformance suite can dirty and fence them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from math import prod

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

Allocator = Callable[[Sequence[int], torch.dtype, torch.device], Tensor]
# Memory, its address and its size.
Scratch = tuple[Tensor | None, int, int]

_allocator: Allocator | None = None
_MOST_SCRATCH_KEPT = 4 << 20
_PIECE_ALIGNMENT = 256
_this_thread = threading.local()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor that may hold anything, aligned to 64 bytes."""
    if _allocator is not None:
        return _allocator(shape, dtype, device)
    return torch.empty(shape, dtype=dtype, device=device)


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`empty` with its arguments fixed. On the host it takes Inductor's way, which costs a third as much."""
    if device.type != "cpu":
        return partial(empty, shape, dtype, device)
    sizes = tuple(map(int, shape))
    strides = tuple(prod(max(size, 1) for size in sizes[axis + 1 :]) for axis in range(len(sizes)))
    return lambda: _empty_strided_cpu(sizes, strides, dtype) if _allocator is None else _allocator(sizes, dtype, device)


def scratch(size: int, device: torch.device, on_host: bool) -> Scratch:
    """Bytes for one native call. A host kernel is done when it returns, so a thread reuses them."""
    if not on_host or size > _MOST_SCRATCH_KEPT or _allocator is not None:
        memory = empty((size,), torch.uint8, device)
        return memory, memory.data_ptr(), size
    kept: Scratch = getattr(_this_thread, "scratch", (None, 0, 0))
    if size > kept[2]:
        memory = _empty_strided_cpu((size,), (1,), torch.uint8)
        kept = _this_thread.scratch = memory, memory.data_ptr(), size
    return kept


def scratch_allocator(sizes: Sequence[int], device: torch.device) -> Callable[[], tuple[object, list[int]]]:
    """For a launcher that needs pieces of these many bytes. Each call gives memory to hold, and the pieces' addresses.

    They share one allocation, except in the conformance suite, which fences each.
    """
    *starts, total = accumulate((size + -size % _PIECE_ALIGNMENT for size in sizes), initial=0)

    def allocate() -> tuple[object, list[int]]:
        if _allocator is not None or not total:
            pieces = [empty((size,), torch.uint8, device) for size in sizes]
            return pieces, [piece.data_ptr() for piece in pieces]
        memory = torch.empty(total, dtype=torch.uint8, device=device)
        address = memory.data_ptr()
        return memory, [address + start for start in starts]

    return allocate


@contextmanager
def allocating_with(allocator: Allocator) -> Iterator[None]:
    """Sends every thread's calls of `empty` to `allocator`."""
    global _allocator
    previous, _allocator = _allocator, allocator
    try:
        yield
    finally:
        _allocator = previous
