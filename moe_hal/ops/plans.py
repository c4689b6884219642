"""A plan is all that follows from a call's signature. It holds no tensor and no address.

The signature is the options, the thread count, the choice of backends, and what Dynamo guards a tensor on: its class,
shape, strides, dtype, device, `requires_grad` and dispatch keys. Storage can change under it, so each call checks that.
"""

import threading
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat
from operator import itemgetter, mod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import TensorBase
from torch._C._dynamo.guards import TensorGuards

from moe_hal.backend.contract import Launcher, leaves_of
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.memory import allocator
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import backend_for
from moe_hal.ops.checks import Cast, autocasting, convert
from moe_hal.storage import extent, is_plain, refuse_storage

Arguments = tuple[Any, ...]

# For each op: for how many keys (`Op._plan` makes them) plans are kept, and how many for each.
MOST_KEYS, MOST_PLANS_A_KEY = 512, 32

_REFERENCE = Dispatcher("reference", KERNELS)


@dataclass(frozen=True, eq=False)
class Output:
    """A tensor for the core to allocate. With `make`, the kernel gets that view of it."""

    shape: Sequence[int]
    dtype: torch.dtype
    make: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class OneRun:
    """Stands for the offsets that put all these rows in one run.

    In the router's call, a backend that `infers_one_run` gets None.
    """

    rows: int
    for_router: bool = False


@dataclass(frozen=True)
class View:
    """Stands for `make(tensor)`. That has the same address, so a launcher never pays for the view."""

    tensor: Tensor
    make: Callable[[Tensor], Tensor]

    @property
    def shape(self) -> torch.Size:
        return self.make(self.tensor).shape


class Call(NamedTuple):
    """What a validator makes of an op's arguments.

    Attributes:
        kernel: A name from the contract, or a function of the core's own.
        arguments: The kernel's, with a `Cast` for a tensor that may need converting.
        results: The outputs that the op returns.
        unused: More that it must return for its schema's sake. They have no elements, and a direct call skips them.
    """

    kernel: str | Callable[..., object]
    arguments: Arguments
    results: tuple[Output, ...]
    unused: tuple[Output, ...] = ()


_OPERAND_TYPES = Tensor, Cast, View, OneRun, Output


class _Operand(int):
    """In a plan's copy of the kernel's arguments, the place of a tensor among the inputs and outputs."""


class Plan:
    """Runs calls that have the signature of `given`.

    Attributes:
        inputs: Picks from an op's arguments the tensors that `run` takes.
        matches: Says whether those have this signature. It aborts the process on a nested tensor.
        absent: Picks the optional tensors that were left out.
        plain: Whether the tensors are ordinary ones, which torch's dispatcher would only pass on.
    """

    def __init__(self, call: Call, given: Arguments, names: Sequence[str], tensor_places: Sequence[int]) -> None:
        read = [leaf for leaf in leaves_of(call.arguments) if isinstance(leaf, (Tensor, Cast, View))]
        tensors = [leaf if isinstance(leaf, Tensor) else leaf.tensor for leaf in read]
        self._kernels = _kernels_for(given[names.index("device")], given[0])
        if not all(tensor.numel() for tensor in tensors):
            # Then there are only indices to check and fills to write, which no backend should have to repeat.
            self._kernels = _REFERENCE
        arguments = call.arguments
        if self._kernels.own.infers_one_run:
            arguments = tuple(None if isinstance(each, OneRun) and each.for_router else each for each in arguments)
        passed = [leaf for leaf in leaves_of(arguments) if isinstance(leaf, _OPERAND_TYPES)]
        # A run has its inputs first, and then what it makes.
        order = sorted(range(len(passed)), key=lambda number: isinstance(passed[number], (OneRun, Output)))
        wanted, numbering = [passed[number] for number in order], [order.index(n) for n in range(len(order))]
        self._as_passed = picker(numbering)
        places = [_place_of(tensor, given) for tensor in tensors]

        self.inputs = picker(places)
        self.absent = picker([place for place in tensor_places if place not in places])
        self.matches = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        # Any other tensor was passed twice, or as a number. It could change, and must not be kept alive.
        self.reusable = sum(isinstance(each, Tensor) for each in given) == len(set(places))
        self.plain = all(map(is_plain, tensors))
        self.requires_grad = any(tensor.requires_grad for tensor in tensors)
        self._extents = [
            (number, tensor.itemsize, size, names[places[number]])
            for number, tensor in enumerate(tensors)
            if (size := extent(tensor))
        ]
        self._casts = [
            (number, leaf.dtype)
            for number, leaf in enumerate(wanted)
            if isinstance(leaf, Cast) and not (leaf.tensor.dtype == leaf.dtype and leaf.tensor.is_contiguous())
        ]
        self._views = {number: make for number, leaf in enumerate(wanted) if (make := getattr(leaf, "make", None))}
        self._allocators = [_maker(each, given[0].device) for each in wanted[len(read) :]]
        self._results = itemgetter(*(_place_of(result, wanted) for result in call.results))
        self._unused = [allocator(each.shape, each.dtype, given[0].device) for each in call.unused]

        numbers = map(_Operand, numbering)
        template = _mapped(lambda x: next(numbers) if isinstance(x, _OPERAND_TYPES) else x, arguments)
        self._kernel, self._device_type = call.kernel, given[0].device.type
        self._under_autocast = autocasting(self._device_type)  # It is among the dispatch keys.
        self._template = self._kernels.with_declared_rounding(template)
        self._planned = self._kernels.planned(call.kernel, self._template) if isinstance(call.kernel, str) else None
        self._launchers: dict[Hashable, Launcher] = {}

    def run(self, inputs: Arguments) -> Any:
        if self._under_autocast and autocasting(self._device_type):
            # The operator has cast what should be cast. Torch calls inside a kernel must keep their precision.
            with torch._C._DisableAutocast():
                return self.run(inputs)
        for number, itemsize, size, name in self._extents:
            tensor = inputs[number]
            if _storage_of(tensor).nbytes() < _offset_of(tensor) * itemsize + size:
                refuse_storage(name, tensor)
        operands = [*inputs]
        for number, dtype in self._casts:
            operands[number] = convert(operands[number], dtype)
        for allocate in self._allocators:
            operands.append(allocate())

        if self._planned is not None:
            addresses = tuple(map(_address_of, self._as_passed(operands)))
            unit = self._planned.alignment
            alignment = unit == 1 or tuple(map(mod, addresses, repeat(unit)))
            launch = self._launchers.get(alignment)
            if launch is None:
                if len(self._launchers) >= MOST_PLANS_A_KEY:
                    self._launchers = {}
                launch = self._launchers[alignment] = self._planned.plan(*self._filled(operands))
            if self._kernels.observer is None:
                if launch is not NotImplemented and launch(addresses) is not NotImplemented:
                    return self._results(operands)
            elif self._kernels.launch_observed(str(self._kernel), self._filled(operands), launch, addresses):
                return self._results(operands)

        kernel = getattr(self._kernels, self._kernel) if isinstance(self._kernel, str) else self._kernel
        kernel(*self._filled(operands))
        return self._results(operands)

    def run_for_schema(self, inputs: Arguments) -> Any:
        """With the unused results too."""
        return (self.run(inputs), *[make() for make in self._unused]) if self._unused else self.run(inputs)

    def _filled(self, operands: list[Tensor]) -> Any:
        seen = [self._views[number](each) if number in self._views else each for number, each in enumerate(operands)]
        return _mapped(lambda leaf: seen[leaf] if type(leaf) is _Operand else leaf, self._template)


class PlanCache(dict[Hashable, tuple[Plan, ...]]):
    """Forgets its oldest entries first. Readers take no lock, since an entry is replaced and never changed."""

    _adding = threading.Lock()

    def add(self, key: Hashable, plan: Plan) -> None:
        with self._adding:
            self[key] = (plan, *self.pop(key, ()))[:MOST_PLANS_A_KEY]
            if len(self) > MOST_KEYS:
                del self[next(iter(self))]


def _maker(operand: Any, device: torch.device) -> Callable[[], Tensor]:
    if isinstance(operand, Output):
        return allocator(operand.shape, operand.dtype, device)
    if device.type == "cpu":
        return partial(_one_run_on_host, operand.rows)
    return partial(torch.full, (1,), operand.rows, dtype=torch.int32, device=device)


@lru_cache(maxsize=64)
def _one_run_on_host(rows: int) -> Tensor:
    # No dispatch mode sees this call, so none can make the result fake.
    return torch.frombuffer(array("i", [rows]), dtype=torch.int32)


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Arguments]:
    """Like `itemgetter`, but it gives a tuple for one place or none too."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(sum(places), sum(places) + len(places)))


def _kernels_for(requested: str, first: Tensor) -> Dispatcher:
    backend = backend_for(requested, first.device)
    if first.is_floating_point() and first.dtype not in backend.kernels.dtypes:
        raise TypeError(
            f"backend {backend.name!r} does not serve {first.dtype}; cast the input to one of "
            f"{backend.kernels.dtypes}, or pass device='reference'"
        )
    return backend.dispatcher


def _place_of(item: object, items: Sequence[object]) -> int:
    return next(place for place, each in enumerate(items) if each is item)


def _mapped(function: Callable[[Any], Any], tree: Arguments) -> Any:
    items = [_mapped(function, item) if isinstance(item, tuple) else function(item) for item in tree]
    return tuple.__new__(type(tree), items)


# Unbound, which is quicker, and the same for every subclass.
_address_of, _storage_of, _offset_of = TensorBase.data_ptr, TensorBase.untyped_storage, TensorBase.storage_offset
