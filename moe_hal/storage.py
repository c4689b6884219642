"""Whether a tensor's memory is really there. FSDP and offloading free a storage, and leave its tensors their shapes."""

from typing import NoReturn

import torch
from torch import Tensor, nn

_NOT_IN_MEMORY = ("Python", "ZeroTensor", "Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper")
_NOT_IN_MEMORY_KEYS = tuple(torch._C._dispatch_key_parse(name) for name in _NOT_IN_MEMORY)


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last, or 0 if its values are not simply in memory."""
    keys = torch._C._dispatch_keys(tensor)
    if (
        tensor.is_meta
        or tensor.is_nested
        or not torch._C._has_storage(tensor)
        or any(map(keys.has, _NOT_IN_MEMORY_KEYS))
    ):
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def is_plain(tensor: Tensor) -> bool:
    """Whether torch would hand this tensor to an op as it is, with no subclass or wrapper taking part."""
    return type(tensor) in (Tensor, nn.Parameter) and extent(tensor) > 0 and not tensor.is_neg()


def check_storage(name: str, tensor: Tensor) -> None:
    """Torch's own kernels do not check this either, and would end the process."""
    size = 0 if torch.compiler.is_compiling() else extent(tensor)
    if size and tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + size:
        refuse_storage(name, tensor)


def refuse_storage(name: str, tensor: Tensor) -> NoReturn:
    raise ValueError(
        f"{name} has shape {list(tensor.shape)}, but its storage has only {tensor.untyped_storage().nbytes()} bytes; "
        "it was freed or shrunk, as FSDP and offloading do outside a module's own forward"
    )
