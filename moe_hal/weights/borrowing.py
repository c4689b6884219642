"""Keeps a load from writing into memory that a layer was only given to read.

A layer copies what it is given. Only a memory-mapped tensor, which may not fit in memory, waits until a load comes.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from moe_hal.storage import is_plain

# By storage, so that a layer which lent its tensors leaves them alone too.
_BORROWED: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()
# For each borrowed tensor in a `state_dict`, the layer's own.
_HELD = WeakIdKeyDictionary()


def copy_or_borrow(tensor: Tensor, given: Iterable[Tensor]) -> Tensor:
    """What a layer may keep of `tensor`, which was made from the caller's `given` ones."""
    if not is_plain(tensor) or not any(is_plain(g) and g.untyped_storage() is tensor.untyped_storage() for g in given):
        return tensor
    if tensor.is_cpu and not tensor.untyped_storage().resizable():  # The only sign that torch gives of a mapping.
        _BORROWED.add(tensor.untyped_storage())
        return tensor
    with torch.inference_mode(False):
        return tensor.detach().clone()


def note_alias(alias: Tensor, held: Tensor) -> None:
    """Call it for a parameter's entry in a `state_dict`, which a distributed checkpoint may be read into."""
    if alias is not held and _is_borrowed(alias):
        _HELD[alias] = weakref.ref(held)


def stop_borrowing(tensors: Iterable[object]) -> None:
    """Call it before a load writes into these. Each stays the same object, since an optimiser may hold it."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and _is_borrowed(tensor):
            held = _HELD.pop(tensor, lambda: None)()
            with torch.inference_mode(tensor.is_inference()):
                copy = tensor.detach().clone()
                if held is not None and held.is_set_to(tensor):
                    held.data = copy
                tensor.data = copy


def _is_borrowed(tensor: Tensor) -> bool:
    return bool(_BORROWED) and is_plain(tensor) and tensor.untyped_storage() in _BORROWED
