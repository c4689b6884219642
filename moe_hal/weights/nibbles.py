"""Four-bit codes, two to a byte, low nibble first."""

import torch
from torch import Tensor


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 [..., n] of values below 16, as uint8 [..., n/2]."""
    return torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., n] as uint8 [..., 2n]."""
    return torch.stack((packed & 0xF, packed >> 4), dim=-1).flatten(-2)
