"""Launches on a real card. A plan calls the launcher of Triton's compiled kernel, and skips the search for it."""

import threading
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from triton import knobs
from triton.runtime import driver

from moe_hal.backend import BackendUnavailableError
from moe_hal_cuda import OLDEST_CAPABILITY
from moe_hal_cuda.target import COMPILER_OPTIONS, Card, Launch

# Triton gives out a kernel's launcher before it has loaded the kernel, so a second thread could launch nothing.
_loading = threading.Lock()


class _Step(NamedTuple):
    """`by_name` holds the arguments that were not given by position, in the kernel's order."""

    compiled: Any
    launcher: Any
    grid: tuple[int, ...]
    by_name: tuple[Any, ...]


class Gpu:
    def __init__(self, index: int) -> None:
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < OLDEST_CAPABILITY:
            raise BackendUnavailableError(
                f"cuda:{index} is sm_{major}{minor}, but the backend needs sm_80 or newer; use another GPU"
            )
        properties = driver.active.utils.get_device_properties(index)
        self.card = Card(10 * major + minor, properties["max_shared_mem"], properties["multiprocessor_count"])
        self._index = index
        self._current_device, self._current_stream = driver.active.get_current_device, driver.active.get_current_stream

    def prepare(self, launch: Launch) -> _Step:
        kernel, grid, arguments, options = launch
        by_name = tuple(options.get(each.name, each.default) for each in kernel.params[len(arguments) :])
        # Triton compiles for the current device, and loads into its context.
        with _loading, torch.cuda.device(self._index):
            compiled = kernel.warmup(*arguments, grid=grid, **options, **COMPILER_OPTIONS)
            return _Step(compiled, compiled.run, (*grid, 1, 1)[:3], by_name)

    def run(self, steps: Sequence[_Step], arguments: Iterable[tuple[Any, ...]]) -> None:
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(steps, arguments)
        stream, hooked = self._current_stream(self._index), _is_hooked()
        for (compiled, launcher, grid, by_name), given in zip(steps, arguments, strict=True):
            if hooked:
                compiled[grid](*given, *by_name, stream=stream)
            else:
                launcher(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *given, *by_name)
        return None


def _is_hooked() -> bool:
    """Whether a profiler, such as Triton's Proton, wants to hear of launches. A hook is a chain, a function or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


@cache
def gpu_of(device: torch.device) -> Gpu:
    return Gpu(device.index)
