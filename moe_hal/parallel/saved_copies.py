"""Notices a write into a `state_dict` whose tensors are copies, as they are when the width is split.

Programs such as `dcp.load(model.state_dict())` count on such a write to reach the model.
"""

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

# By a tensor that stands for the experts, so that an op in a compiled graph can ask too.
_COPIES = WeakIdKeyDictionary()


class _Copy:
    """Shares the version counters of a DTensor and of its local part, but keeps none of their memory alive."""

    def __init__(self, key: str, saved: DTensor) -> None:
        self.key, self.storage = key, StorageWeakRef(saved._local_tensor.untyped_storage())
        outer, inner = saved.detach(), saved._local_tensor.detach()
        inner.data = outer._local_tensor = inner.new_empty(0)  # type: ignore[attr-defined]
        self.versions = [(tensor, tensor._version) for tensor in (outer, inner)]

    def was_written(self) -> bool:
        return any(tensor._version != version for tensor, version in self.versions)


def note_copy(owner: Tensor, key: str, saved: DTensor) -> None:
    _COPIES.setdefault(owner, []).append(_Copy(key, saved))


def forget_writes(owner: Tensor) -> None:
    """For a load, which replaces what they were meant for."""
    for copy in _COPIES.get(owner, ()):
        copy.versions = [(tensor, tensor._version) for tensor, _ in copy.versions]


def check_no_lost_writes(owner: Tensor) -> None:
    if copies := _COPIES.get(owner):
        if written := next((copy for copy in copies if copy.was_written()), None):
            raise RuntimeError(
                f"{written.key} was changed in a state_dict, which has only copies of experts that are split by width; "
                "pass that state_dict to load_state_dict"
            )
        copies[:] = [copy for copy in copies if not copy.storage.expired()]
