"""Launching from plans. A host function runs once for each signature, and later calls only fill in addresses.

A plan holds compiled kernels, grids and numbers, but no tensor and no address. The core picks it by shapes, strides,
types, device and alignment. The TF32 setting, the stream and the scratch memory are taken afresh on every call.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_hal.backend import PlannedKernel, scratch_allocator
from moe_hal_cuda.recording import ALIGNMENT, Recording, signature_of
from moe_hal_cuda.target import Pointer, Runner

Launcher = Callable[[tuple[int, ...]], object]

_MOST_SIGNATURES = 512
# What `torch.backends.cuda.matmul.fp32_precision` calls, without two lookups that fail first.
_fp32_precision = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
_generation = 0


def forget_plans() -> None:
    """Makes every call plan afresh. It is for whoever changes what a host function would choose, such as a tiling."""
    global _generation
    _generation += 1


class PlannedFunction(PlannedKernel):
    """A host function as a kernel of the contract. `runner_for` gives the runner for tensors on a device."""

    alignment = ALIGNMENT

    def __init__(self, function: Callable[..., object], runner_for: Callable[[torch.device], Runner]) -> None:
        self._function, self._runner_for = function, runner_for
        # The core keeps its own launchers, but its compositions of kernels ask for one on every call.
        self._launcher_for = lru_cache(_MOST_SIGNATURES)(self._launcher)

    def plan(self, *arguments: Any) -> Launcher:
        first = arguments[0]
        return self._launcher_for(signature_of(arguments), first.device, first.dtype == torch.float32)

    def _launcher(self, signature: Hashable, device: torch.device, in_fp32: bool) -> Launcher:
        latest: tuple[Hashable, Launcher] = None, _decline

        def launch(addresses: tuple[int, ...]) -> object:
            nonlocal latest
            settings = (_generation, _fp32_precision()) if in_fp32 else _generation
            planned_for, run = latest
            if planned_for != settings:
                run = self._planned(signature, device)
                latest = settings, run
            return run(addresses)

        return launch

    def _planned(self, signature: Hashable, device: torch.device) -> Launcher:
        runner = self._runner_for(device)
        # The stand-ins are none of the caller's business, and a mode could make them fake.
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            recording = Recording(self._function, signature, runner.card)
            return _decline if recording.declined else Plan(recording, runner, device).run


def _decline(addresses: tuple[int, ...]) -> object:
    return NotImplemented


class Plan:
    """A recording's launches, ready to run.

    A call's values lie in one list: the constants, then the addresses, then what each of `_builders` makes of the
    values before it. Most builders are an `itemgetter`, so a launch's nested arguments cost no Python frame.
    """

    def __init__(self, recording: Recording, runner: Runner, device: torch.device) -> None:
        self._run = runner.run
        self._steps = [runner.prepare(launch) for launch in recording.launches]
        self._allocate = scratch_allocator(recording.scratch_bytes, device)
        self._constants = [leaf for launch in recording.launches for leaf in _constants_in(launch.arguments)]
        self._builders: list[Callable[[list[Any]], Any]] = []
        numbering = iter(range(len(self._constants)))
        self._places = [self._place(launch.arguments, recording, numbering) for launch in recording.launches]

    def run(self, addresses: tuple[int, ...]) -> None:
        _memory, scratch = self._allocate()  # Torch frees it in the stream's order, so it need only last this call.
        values: list[Any] = [*self._constants, *addresses, *scratch]
        for build in self._builders:
            values.append(build(values))
        self._run(self._steps, [values[place] for place in self._places])

    def _place(self, argument: Any, recording: Recording, numbering: Iterator[int]) -> int:
        """Where among a call's values this argument will be. `numbering` counts off the constants."""
        first_address = len(self._constants)
        build: Callable[[list[Any]], Any]
        if _is_constant(argument):
            return next(numbering)
        if isinstance(argument, Tensor):
            number, offset = recording.locate(argument)
            if not offset:
                return first_address + number
            build = partial(_moved, first_address + number, offset)
        elif isinstance(argument, TensorDescriptor):
            fields = vars(argument) | {"base": argument.base.dtype}
            build = partial(_descriptor, self._place(argument.base, recording, numbering), fields)
        else:
            places = [self._place(each, recording, numbering) for each in argument]
            build = itemgetter(*places) if len(places) > 1 else partial(_alone, places[0])
        self._builders.append(build)
        return first_address + len(recording.tensors) + len(self._builders) - 1


def _is_constant(argument: Any) -> bool:
    if isinstance(argument, tuple):
        return all(map(_is_constant, argument))
    return not isinstance(argument, Tensor | TensorDescriptor)


def _constants_in(argument: Any) -> list[Any]:
    if _is_constant(argument):
        return [argument]
    return [leaf for each in argument for leaf in _constants_in(each)] if isinstance(argument, tuple) else []


def _moved(place: int, offset: int, values: list[Any]) -> Any:
    return values[place] + offset


def _alone(place: int, values: list[Any]) -> Any:
    return (values[place],)


def _descriptor(place: int, fields: dict[str, Any], values: list[Any]) -> Any:
    """Skips the constructor, whose checks have passed for this signature."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, base=Pointer(values[place], fields["base"]))
    return descriptor
