"""The one source of kernels' outputs and scratch, so that the conformance suite can dirty and fence them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Allocator = Callable[[Sequence[int], torch.dtype, torch.device], Tensor]

_allocator: Allocator | None = None


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor that may hold anything, aligned to 64 bytes."""
    if _allocator is not None:
        return _allocator(shape, dtype, device)
    return torch.empty(shape, dtype=dtype, device=device)


@contextmanager
def allocating_with(allocator: Allocator) -> Iterator[None]:
    """Sends every thread's calls of `empty` to `allocator`."""
    global _allocator
    previous, _allocator = _allocator, allocator
    try:
        yield
    finally:
        _allocator = previous
