"""`moe-hal build`."""

import time
from typing import Annotated

import typer

from moe_hal.backend.discovery import Plugin, plugins
from moe_hal.cli.common import err, fail, out


def build(
    device: Annotated[
        list[str] | None,
        typer.Option(help="A backend to build, even if its hardware is absent. May be repeated."),
    ] = None,
) -> None:
    """Compile kernels ahead of time, for an image that will have no compiler.

    With no --device, it builds every backend that can run here.
    """
    chosen = [_named(name) for name in device] if device else [plugin for plugin in plugins() if _runs_here(plugin)]
    failed = [plugin.name for plugin in chosen if not _build(plugin)]
    if failed:
        fail(f"could not build {', '.join(failed)}")


def _named(device: str) -> Plugin:
    plugin = next((plugin for plugin in plugins() if plugin.name == device.partition(":")[0]), None)
    if plugin is None:
        fail(f"--device {device!r} names no installed backend; use one of {sorted({p.name for p in plugins()})}")
    return plugin


def _runs_here(plugin: Plugin) -> bool:
    spec = plugin.active_spec
    try:
        reason = plugin.fault if spec is None else spec.probe()
    except Exception as error:
        reason = f"its probe raised {type(error).__name__}: {error}"
    if reason is not None:
        out.print(f"{plugin.name}: skipped, because {reason}", soft_wrap=True)
    return reason is None


def _build(plugin: Plugin) -> bool:
    spec = plugin.active_spec
    if spec is None:
        err.print(f"{plugin.name}: {plugin.fault}", soft_wrap=True)
        return False
    started = time.perf_counter()
    try:
        (spec.build or spec.load)()
    except Exception as error:  # One backend's failure must not stop the others.
        err.print(f"{plugin.name}: {error}", soft_wrap=True)
        return False
    emulated = " for emulation" if plugin.emulated else ""
    out.print(f"{plugin.name}: ready{emulated} ({time.perf_counter() - started:.1f} s)")
    return True
