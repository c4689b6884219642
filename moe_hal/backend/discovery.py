"""Finds backends through entry points. One broken plugin never affects another."""

from __future__ import annotations

import os
import re
import threading
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata

import pluggy
import torch

from moe_hal.backend.contract import CONTRACT_VERSION, ENTRY_POINT_GROUP, BackendSpec, Hooks, Kernels
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.errors import BackendUnavailableError

DISTRIBUTION = "moe-hal"

# Every call reads this, and `os.environ.get` takes twenty times as long when the variable is not set.
emulation_setting = partial(os.environ._data.get, os.environ.encodekey("MOE_HAL_EMULATE"))  # type: ignore[attr-defined]


def emulation_requested() -> bool:
    return emulation_setting() in ("1", b"1")


@dataclass
class Plugin:
    """One entry point: its descriptor, or else the reason why it has none."""

    name: str
    distribution: str
    spec: BackendSpec | None = None
    fault: str | None = None
    _outcomes: dict[bool, Dispatcher | str] = field(default_factory=dict)
    _loading: threading.RLock = field(default_factory=threading.RLock)

    @property
    def built_in(self) -> bool:
        return self.distribution == DISTRIBUTION

    @property
    def emulated(self) -> bool:
        return self.spec is not None and self.spec.emulator is not None and emulation_requested()

    @property
    def active_spec(self) -> BackendSpec | None:
        """The descriptor in force: the emulator's, under emulation."""
        return self.spec.emulator if self.spec is not None and self.emulated else self.spec

    def load(self) -> Dispatcher | str:
        """The backend's kernels, or the reason why it is unavailable. Either is worked out once."""
        with self._loading:
            if self.emulated not in self._outcomes:
                self._outcomes[self.emulated] = self._probe_and_load()
            return self._outcomes[self.emulated]

    def _probe_and_load(self) -> Dispatcher | str:
        spec = self.active_spec
        if spec is None:
            return str(self.fault)
        try:
            if (reason := spec.probe()) is not None:
                return str(reason)
            kernels = spec.load()
            # Loading may be what teaches torch the device type. If it is still unknown, this raises.
            torch.device(spec.device_type or "cpu")
        except BackendUnavailableError as error:
            return str(error)
        except (Exception, SystemExit) as error:
            return f"loading it raised {type(error).__name__}: {error}"
        if not isinstance(kernels, Kernels):
            return f"its load() must return moe_hal.backend.Kernels, but returned {type(kernels).__name__}"
        return Dispatcher(self.name, kernels)


@cache
def plugins() -> list[Plugin]:
    """Every installed backend. The built-in ones come first, so that they keep their names."""
    found: list[Plugin] = []
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    for entry_point in sorted(entry_points, key=lambda e: (_distribution(e) != DISTRIBUTION, _distribution(e))):
        plugin = _describe(entry_point)
        owner = next((other for other in found if other.spec is not None and other.name == plugin.name), None)
        if owner is not None:
            fault = f"the name {plugin.name!r} belongs to {owner.distribution}; uninstall or rename one of them"
            plugin = Plugin(plugin.name, plugin.distribution, fault=fault)
        found.append(plugin)
    return found


def _distribution(entry_point: metadata.EntryPoint) -> str:
    return entry_point.dist.name.replace("_", "-") if entry_point.dist else ""


def _describe(entry_point: metadata.EntryPoint) -> Plugin:
    distribution = _distribution(entry_point)
    # A manager each, since pluggy stops at the first plugin that raises.
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(Hooks)
    try:
        manager.register(entry_point.load())
        spec = manager.hook.moe_hal_backend()
    except (Exception, SystemExit) as error:
        fault = f"{entry_point.value} raised {type(error).__name__}: {error}"
        return Plugin(entry_point.name, distribution, fault=fault)
    if not isinstance(spec, BackendSpec):
        fault = f"{entry_point.value} needs a moe_hal_backend() that is marked @hookimpl and returns a BackendSpec"
        return Plugin(entry_point.name, distribution, fault=fault)
    if (malformed := _malformed(spec)) is not None:
        return Plugin(entry_point.name, distribution, fault=malformed)
    if spec.contract_version != CONTRACT_VERSION:
        fault = (
            f"it was written for contract version {spec.contract_version}, but this moe_hal has version "
            f"{CONTRACT_VERSION}; install matching releases of {distribution} and {DISTRIBUTION}"
        )
        return Plugin(spec.name, distribution, fault=fault)
    return Plugin(spec.name, distribution, spec)


def _malformed(spec: BackendSpec) -> str | None:
    """Selection reads these fields of every plugin, so a wrong one would break the choice of any backend."""
    if not isinstance(spec.name, str) or not re.fullmatch(r"[\w.-]+", spec.name):
        return f"its name must be made of letters, digits, '_', '-' and '.', but is {spec.name!r}"
    if not isinstance(spec.aliases, (tuple, list)):
        return f"its aliases must be a tuple of names, but are {spec.aliases!r}"
    if spec.emulator is not None and not isinstance(spec.emulator, BackendSpec):
        return f"its emulator must be a BackendSpec, but is {type(spec.emulator).__name__}"
    return None
