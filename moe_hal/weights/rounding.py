"""What the formats share in choosing scales and codes.

A format's `round` takes finite fp32 `groups` [G, size], and gives uint8 codes of that shape with one scale [G, 1] for
each group. No decoded value exceeds `limit`, the largest number of the weight's own type, and no scale is subnormal,
since some hardware reads those as zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


class Rounded(NamedTuple):
    codes: Tensor
    scale: Tensor
    zeros: Tensor | None = None


def bounded(span: Tensor, steps: float, ceiling: Tensor | float, dtype: torch.dtype) -> Tensor:
    """span / steps as a scale of `dtype`: zero, or a normal number that rounding has not lifted above `ceiling`."""
    size = (span.abs() / steps).clamp_(min=_TINY).clamp_(max=ceiling * (1 - torch.finfo(dtype).eps))
    return (size * span.sign()).to(dtype)


def nonzero(divisor: Tensor) -> Tensor:
    """Only a group of zeros has a zero divisor, and any other number divides it as well."""
    return divisor.masked_fill(divisor == 0, 1)


def as_bytes(codes: Tensor) -> Tensor:
    """Whole floats as uint8, in two's complement. On a CPU these two casts take a third of the time of a direct one."""
    return codes.to(torch.int16).to(torch.uint8)
