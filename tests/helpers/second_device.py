"""A second torch device, `card`, that stands in for an accelerator. Importing this changes the process for good.

Its tensors are plain ones under torch's PrivateUse1 key, with their bytes in host memory. Each op runs the CPU's kernel
on those bytes, and refuses a mix of devices as CUDA does. `crossings` lists the copies between the two.
"""

from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class _Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    @contextmanager
    def device(self, device):
        yield


_setup_privateuseone_for_python_backend("card", _Module())
# The engine's thread for a device would call into Python as the interpreter exits.
torch.autograd.set_multithreading_enabled(False)

CARD = torch.device("card:0")
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = (aten.index, aten.index_put_, aten._index_put_impl_)


class Crossing(NamedTuple):
    to: str
    shape: tuple[int, ...]
    dtype: torch.dtype


_logs = []


@contextmanager
def crossings():
    _logs.append(log := [])
    try:
        yield log
    finally:
        _logs.pop()


def _on_host(tensor):
    if tensor.device != CARD:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage_on_card(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CARD, memory.nbytes())
    storage.host = memory
    return storage


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. A device that is made in Python has no allocator."""
    return _storage_on_card(clone(storage.host)) if storage.device == CARD else clone(storage)


def _point(tensor, host):
    """Gives a tensor on the card the memory and the layout of one on the host."""
    storage = _storage_on_card(host.untyped_storage())
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def _on_card(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _run(op, *arguments, **options):
    # Python is handed a number where C++ had wrapped one in a tensor.
    arguments = [
        torch.tensor(given) if isinstance(given, int | float) and str(declared.type) == "Tensor" else given
        for given, declared in zip(arguments, op._schema.arguments, strict=False)
    ]
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
    if op.overloadpacket not in _TAKE_HOST_INDICES and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found card and cpu")
    hosts = {id(tensor): _on_host(tensor) for tensor in tensors}

    def lowered(leaf):
        return hosts[id(leaf)] if isinstance(leaf, Tensor) else "cpu" if isinstance(leaf, torch.device) else leaf

    with torch._C._DisableAutocast():
        result = op(*tree_map(lowered, arguments), **tree_map(lowered, options))
    given = {id(hosts[id(tensor)]): tensor for tensor in tensors}

    def raised(host):
        if (tensor := given.get(id(host))) is None:
            return _on_card(host)
        return tensor if tensor.shape == host.shape else _point(tensor, host)

    return tree_map_only(Tensor, raised, result)


def _copy(source, target, non_blocking=False):
    if source.device != target.device and source.numel():
        for log in _logs:
            log.append(Crossing(target.device.type, tuple(source.shape), source.dtype))
    _on_host(target).copy_(_on_host(source))
    return target


def _in_autocast_type(op, *arguments):
    dtype = torch.get_autocast_dtype("card")
    with torch.autocast("card", enabled=False):
        return op(*tree_map_only(Tensor, lambda tensor: tensor.to(dtype), arguments))


torch.UntypedStorage.clone = _clone_storage
torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None  # It has no cache, and no queue.
_every_op, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_op.fallback(_run, "PrivateUse1")
_every_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten.impl("_copy_from", _copy, "PrivateUse1")
_aten.impl("linear", partial(_in_autocast_type, aten.linear.default), "AutocastPrivateUse1")
# These only describe memory, so the CPU's kernels serve any device.
for _view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
    _aten.impl(_view.default, partial(_view.default.redispatch, _CPU), "PrivateUse1")
for _setter in (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor):
    _aten.impl(_setter, partial(_setter.redispatch, _CPU), "PrivateUse1")
