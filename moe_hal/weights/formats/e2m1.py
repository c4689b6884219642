"""The four-bit floats that MXFP4 and NVFP4 both have for codes."""

import torch
from torch import Tensor

from moe_hal.weights.formats.base import WHOLE_ROW, check_codes, check_grid, check_type
from moe_hal.weights.nibbles import unpack_nibbles
from moe_hal.weights.rounding import as_bytes

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST = MAGNITUDES[-1]

_SIGN = 8


def check_tensors(owner: str, packed: Tensor, scale: Tensor, scale_dtype: torch.dtype, group_size: int) -> None:
    check_codes(f"{owner}: packed", packed, torch.uint8, "[E, out, in/2]")
    check_type(f"{owner}: scale", scale, (scale_dtype,))
    experts, rows, pairs = packed.shape
    if 2 * pairs % group_size:
        raise ValueError(f"{owner}: rows must be a multiple of {group_size} wide, but are {2 * pairs}")
    accepted: list[tuple[int, ...]] = [(experts, rows, 2 * pairs // group_size)]
    check_grid(f"{owner}: scale", scale, accepted, f"one for every {group_size} columns")


def fixed_group_size(format: str, size: int, asked: int, columns: int) -> int:
    if (columns if asked == WHOLE_ROW else asked) != size:
        raise ValueError(f"{format} always has groups of {size}, but group_size is {asked}; leave it out")
    if columns % size:
        raise ValueError(f"{format} needs rows that are a multiple of {size} wide, but they are {columns}; use fp8")
    return size


def values_of(packed: Tensor, dtype: torch.dtype) -> Tensor:
    magnitudes = torch.tensor(MAGNITUDES, dtype=dtype, device=packed.device)
    return torch.cat((magnitudes, -magnitudes))[unpack_nibbles(packed).int()]


class Rounder:
    """Rounds magnitudes of one shape again and again, in two buffers that stay in the cache."""

    def __init__(self, like: Tensor) -> None:
        self._codes, self._spare = torch.empty_like(like), torch.empty_like(like)

    def nearest_codes(self, magnitudes: Tensor, signs_from: Tensor) -> Tensor:
        return as_bytes(self._positions(magnitudes)).add_(signs_from.signbit().view(torch.uint8), alpha=_SIGN)

    def error(self, magnitudes: Tensor) -> Tensor:
        """The length of what each group loses, as [G, 1]."""
        codes = self._positions(magnitudes)
        # The three lines again: c / 2, c - 2 and 2c - 8.
        nearest = torch.mul(codes, 0.5, out=self._spare).clamp_(min=codes.sub_(2))
        nearest.clamp_(min=codes.sub_(2).mul_(2))
        error: Tensor = torch.linalg.vector_norm(nearest.sub_(magnitudes), dim=1, keepdim=True)
        return error

    def _positions(self, magnitudes: Tensor) -> Tensor:
        """The nearest code, as a float. Codes rise along three lines: by 2 a unit up to 2, by 1 up to 4, then by ½."""
        position = torch.mul(magnitudes, 2, out=self._codes).clamp_(max=torch.add(magnitudes, 2, out=self._spare))
        position.clamp_(max=torch.mul(magnitudes, 0.5, out=self._spare).add_(4))
        return position.clamp_(max=len(MAGNITUDES) - 1).round_()
