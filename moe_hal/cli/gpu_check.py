"""`moe-hal gpu-check`."""

import math
import signal
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from moe_hal.backend.discovery import emulation_requested, plugins
from moe_hal.bench.peers import installed_peers
from moe_hal.bench.presets import DEFAULT_PRESET, parse_layer
from moe_hal.bench.storage import usual_storage
from moe_hal.cli.common import comma_separated, fail, finite, reporting_errors, token_counts
from moe_hal.conformance import Size

_TOKENS = "1,8,64,512,2048,8192"
_EMULATED_LAYER, _EMULATED_TOKENS = "128,128,4,2", "1,80"
_MOST_WORKERS = 16
# What a worker may hold of the card's memory: its context, the default layer, its gradient and a prefill's scratch.
_BYTES_A_WORKER = 9 * 2**29


def gpu_check(
    device: Annotated[
        str | None, typer.Option(help="Backends, with commas between.", show_default="all that can use the card")
    ] = None,
    parts: Annotated[str, typer.Option(help="Which parts to run.")] = "smoke,bench,cpu-experts,suite",
    folder: Annotated[Path, typer.Option("--out", file_okay=False, help="For the results.")] = Path("build/gpu-check"),
    seconds: Annotated[float | None, typer.Option(min=0, callback=finite, help="Stop after this long.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip the jobs that have a result in --out.")] = False,
    emulate: Annotated[bool, typer.Option("--emulate", help="Rehearse on the CPU, with a tiny layer.")] = False,
    preset: Annotated[str | None, typer.Option(help="The layer, as for bench.", show_default=DEFAULT_PRESET)] = None,
    tokens: Annotated[str | None, typer.Option(help="Token counts.", show_default=_TOKENS)] = None,
    formats: Annotated[
        str | None, typer.Option(help="Quantised formats to time; '' for none.", show_default="the backend's")
    ] = None,
    peer: Annotated[bool, typer.Option(help="Time transformers' grouped_mm too, if it is installed.")] = True,
    size: Annotated[
        Size | None, typer.Option(help="The suite's largest cases.", show_default="small if emulated, else standard")
    ] = None,
    select: Annotated[str, typer.Option("--select", "-k", help="Run the suite's cases that match.")] = "",
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes that share the card.", show_default="by cores and memory")
    ] = None,
    job_seconds: Annotated[
        float | None,
        typer.Option(min=0.1, callback=finite, help="Take a job to hang after this long.", show_default="30 to 400"),
    ] = None,
) -> None:
    """Run a smoke test, the benchmark and the suite on a card, and keep each result whatever goes wrong."""
    try:
        from moe_hal.gpu_check.runner import PARTS, Check
        from moe_hal.gpu_check.settings import Settings
    except ModuleNotFoundError as error:
        fail(f"the check needs {error.name}; install it with: pip install 'moe-hal[conformance]'")
    chosen, emulate = comma_separated(parts), emulate or emulation_requested()
    if not chosen or not set(chosen) <= set(PARTS):
        fail(f"--parts takes any of {','.join(PARTS)}, but is {parts!r}")

    with reporting_errors():
        layer = parse_layer(preset or (_EMULATED_LAYER if emulate else DEFAULT_PRESET))
        counts = token_counts(tokens or (_EMULATED_TOKENS if emulate else _TOKENS))
        wanted = None if formats is None else comma_separated(formats)
        for format in wanted or ():
            usual_storage(format).check(layer)
        peers = ["transformers"] if peer and "transformers" in installed_peers() else []
        names = comma_separated(device or "") or _backends(emulate)
        options = layer, counts, wanted, peers, emulate, size, select, workers or _workers(emulate), job_seconds
        check = Check([Settings(name, folder, *options) for name in names], chosen, typer.echo)
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped; --resume runs what is left"))
        try:
            check.run(math.inf if seconds is None else seconds, resume)
        finally:
            signal.signal(signal.SIGTERM, previous)

    verdict = "FAIL" if check.failed else "PASS" if check.finished else "UNFINISHED"
    typer.echo(f"{verdict}; the results are in {folder}" + "; --resume runs what is left" * (not check.finished))
    raise typer.Exit(0 if verdict == "PASS" else 1)


def _backends(emulate: bool) -> list[str]:
    """The card's own backend comes first."""
    specs = [plugin.spec for plugin in plugins() if plugin.spec and plugin.spec.device_type not in (None, "cpu")]
    usable = [each for spec in specs if (each := spec.emulator if emulate else spec) is not None]
    reasons = {spec.name: spec.probe() for spec in sorted(usable, key=lambda spec: spec.name != spec.device_type)}
    if None not in reasons.values():
        fail("no backend finds a card. " + " ".join(f"{name}: {reason}." for name, reason in reasons.items()))
    return [name for name, reason in reasons.items() if reason is None]


def _workers(emulate: bool) -> int:
    from moe_hal.gpu_check.supervisor import cores

    card = None if emulate else torch.accelerator.current_accelerator(check_available=True)
    properties = getattr(getattr(torch, card.type), "get_device_properties", None) if card else None
    fitting = _MOST_WORKERS if properties is None else properties(0).total_memory // _BYTES_A_WORKER
    return max(min(cores(), fitting, _MOST_WORKERS), 1)
