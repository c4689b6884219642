"""Protects buffers that must keep their type. FSDP and others cast buffers without telling their module."""

import torch
from torch import Tensor


def float8_as_bytes(tensor: Tensor) -> Tensor:
    """Torch cannot unpickle float8 nor broadcast it with Gloo, and code that casts floats would take it for them."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor


def undo_cast(cast: Tensor, uncast: Tensor | None, *, by_element: bool) -> Tensor:
    """The values that `cast` was made from, unless it has changed since.

    Args:
        uncast: A second tensor on the buffer's old memory, which has outlived the cast.
        by_element: Restore each element that is unchanged. Otherwise one change means that all are new values.
    """
    if uncast is None or uncast.is_meta or uncast.shape != cast.shape:
        return cast
    uncast = uncast.to(cast.device)
    unchanged = uncast.to(cast.dtype) == cast
    if by_element or torch.compiler.is_compiling():
        return torch.where(unchanged if by_element else unchanged.all(), uncast, cast.to(uncast.dtype))
    return uncast if unchanged.all() else cast
