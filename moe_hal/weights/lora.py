"""A low-rank update of each expert's weight."""

from typing import NamedTuple

import torch
from torch import Tensor


class Lora(NamedTuple):
    """Makes a weight W [E, out, in] act as W + scale · b · a, which is never formed.

    Attributes:
        a: [E, r, in], in any float type and with any strides.
        b: [E, out, r], likewise.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


def as_gemm_weight(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A factor in `dtype`, with one of each matrix's axes contiguous. PEFT's fastest axis is often the expert."""
    if factor.dtype == dtype and (factor.stride(1) == 1 or factor.stride(2) == 1):
        return factor
    return factor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def for_runs(lora: Lora, offsets: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`a`, `b` and the offsets for two grouped GEMMs on `count` rows of `dtype`.

    With fewer rows than experts, each row becomes a run of its own, so only the routed experts' factors are copied.
    """
    a, b, _ = lora
    learns = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)  # Indexing has no ordered backward.
    if not torch.compiler.is_compiling() and not learns and 0 < count < len(offsets):
        rows = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
        experts = torch.searchsorted(offsets[:-1], rows, right=True)
        a, b, offsets = a[experts], b[experts], (rows + 1).minimum(offsets[-1])
    return as_gemm_weight(a, dtype), as_gemm_weight(b, dtype), offsets
