"""Turns `device=`, or the tensors' own device, into a backend."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from moe_hal.backend.contract import BackendSpec, Kernels
from moe_hal.backend.discovery import Plugin, emulation_requested, plugins
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.errors import BackendUnavailableError

Device = str | torch.device | None

# Counts changes to the table of plugins. A plan belongs to one generation.
generation = 0


@dataclass(frozen=True)
class Backend:
    """A backend that is ready to run.

    Attributes:
        device: The torch device to put tensors on.
        emulated: Whether its kernels run on the CPU, under `MOE_HAL_EMULATE=1`.
    """

    name: str
    device: torch.device
    emulated: bool
    dispatcher: Dispatcher
    serves_any_device: bool

    @property
    def kernels(self) -> Kernels:
        """The backend's own kernels, and what it declares about them."""
        return self.dispatcher.own

    def serves(self, device: torch.device) -> bool:
        same_index = self.device.index is None or self.device.index == (device.index or 0)
        return self.serves_any_device or (device.type == self.device.type and same_index)


@dataclass(frozen=True)
class BackendStatus:
    """An installed backend: either `backend` is ready, or `reason` says why not."""

    name: str
    distribution: str
    backend: Backend | None
    reason: str | None

    @property
    def available(self) -> bool:
        return self.backend is not None


def list_backends() -> list[BackendStatus]:
    """Every installed backend, broken ones too. It loads those that can run, so it may compile."""
    statuses = []
    for plugin in plugins():
        loaded = plugin.load()
        if isinstance(loaded, str):
            statuses.append(BackendStatus(plugin.name, plugin.distribution, None, loaded))
        else:
            statuses.append(BackendStatus(plugin.name, plugin.distribution, _ready(plugin, loaded, None), None))
    return statuses


def get_backend(device: Device = None) -> Backend:
    """The backend that `device` names, such as `"cpu"`, `"name:1"` or a `torch.device`.

    Left out, it is the backend for tensors on torch's default device.

    Raises:
        ValueError: No backend has that name.
        BackendUnavailableError: It cannot run here.
    """
    if device is None:
        return backend_for("", torch.get_default_device())
    name, colon, index = str(device).partition(":")
    if colon and not index.isdecimal():
        raise ValueError(f"device must be a backend's name, or name:index, but is {device!r}")
    named = [plugin for plugin in plugins() if plugin.name == name]
    aliased = [plugin for plugin in plugins() if plugin.spec is not None and name in plugin.spec.aliases]
    candidates = named + aliased
    if all(plugin.spec is None for plugin in candidates):
        # A plugin may go by another name than the device type that it alone serves.
        candidates += _serving(name)
    if not candidates:
        raise ValueError(_unknown_backend(name))
    return _first_ready(candidates, int(index) if colon else None)


def backend_for(requested: str, device: torch.device) -> Backend:
    """The backend for tensors on `device`. An empty `requested` follows the tensors."""
    return _backend_for(requested, device, emulation_requested())


@contextmanager
def temporary_backend(spec: BackendSpec) -> Iterator[None]:
    """Makes a backend known by name with no entry point, for tests."""
    plugin = Plugin(spec.name, "temporary", spec)
    plugins().append(plugin)
    forget_choices()
    try:
        yield
    finally:
        plugins().remove(plugin)
        forget_choices()


def forget_choices() -> None:
    """Follows a change to the table of plugins."""
    global generation
    _backend_for.cache_clear()
    generation += 1


@cache
def _backend_for(requested: str, device: torch.device, _emulating: bool) -> Backend:
    if not requested:
        return _following(device)
    backend = get_backend(requested)
    if not backend.serves(device):
        raise ValueError(
            f"device={requested!r} takes tensors on {backend.device}, but these are on {device}; operators never move "
            f"tensors, so use .to(moe_hal.get_backend({requested!r}).device)"
        )
    return backend


def _following(device: torch.device) -> Backend:
    candidates = _serving(device.type)
    try:
        if not candidates:
            raise BackendUnavailableError(f"no installed backend serves {device.type} tensors")
        return _first_ready(candidates, device.index)
    except BackendUnavailableError as error:
        warnings.warn(f"moe_hal is running its slow reference, because {error}", RuntimeWarning, stacklevel=1)
        return get_backend("reference")


def _serving(device_type: str) -> list[Plugin]:
    """The built-in backends for a device type if one can run, or else the plugin that alone can. Never an emulator."""
    serving = [p for p in plugins() if p.spec is not None and p.spec.device_type == device_type and not p.emulated]
    built_in = [plugin for plugin in serving if plugin.built_in]
    if any(not isinstance(plugin.load(), str) for plugin in built_in):
        return built_in
    available = [plugin for plugin in serving if not isinstance(plugin.load(), str)]
    if len(available) > 1:
        names = [plugin.name for plugin in available]
        raise ValueError(f"several backends serve {device_type} tensors; pass one of {names} as device=")
    return available or serving


def _first_ready(candidates: list[Plugin], index: int | None) -> Backend:
    for plugin in candidates:
        if not isinstance(loaded := plugin.load(), str):
            return _ready(plugin, loaded, index)
    raise BackendUnavailableError(f"backend {candidates[0].name!r} is unavailable: {candidates[0].load()}")


def _ready(plugin: Plugin, dispatcher: Dispatcher, index: int | None) -> Backend:
    assert plugin.active_spec is not None
    device_type = plugin.active_spec.device_type
    if device_type in (None, "cpu"):
        device = torch.device("cpu")
    else:
        device = torch.device(device_type if index is None else f"{device_type}:{index}")
    return Backend(plugin.name, device, plugin.emulated, dispatcher, serves_any_device=device_type is None)


def _unknown_backend(name: str) -> str:
    if not plugins():
        return "no backend is installed: moe_hal finds them through entry points, so install it with pip"
    return f"device={name!r} names no installed backend; use one of {sorted({plugin.name for plugin in plugins()})}"
