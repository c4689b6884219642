"""`moe-hal bench`."""

import json
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.live import Live

from moe_hal.backend.discovery import DISTRIBUTION
from moe_hal.backend.selection import Backend, get_backend
from moe_hal.bench.layer import LayerSettings, bench_layer
from moe_hal.bench.memory import bench_memory
from moe_hal.bench.presets import PRESETS, parse_layer
from moe_hal.bench.timing import Progress
from moe_hal.cli import bench_tables
from moe_hal.cli.common import DeviceOption, Dtype, describe, err, fail, out, reporting_errors, require_transformers
from moe_hal.weights.formats import INT4_GROUP_SIZES
from moe_hal.weights.operand import FORMATS

DEFAULT_PRESET = "qwen3-30b-a3b"


def bench(
    preset: Annotated[
        str | None, typer.Option(help=f"The layer: {', '.join(PRESETS)}; or H,I,E,K.", show_default=DEFAULT_PRESET)
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts.", show_default="1,8,64,512; 512 with --model; 32768 with --memory")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the activations and dense weights.")] = Dtype.bf16,
    device: DeviceOption = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time forward plus backward.")] = False,
    formats: Annotated[
        str | None, typer.Option(help=f"Time moe_hal alone, with weights in any of {','.join(FORMATS)}.")
    ] = None,
    group_size: Annotated[int, typer.Option(help="The columns that share an int4 scale.")] = 32,
    model: Annotated[str | None, typer.Option(help="Time this whole model: a folder, or a name on the Hub.")] = None,
    new_tokens: Annotated[int, typer.Option(min=2, help="How many tokens --model generates.")] = 32,
    memory: Annotated[bool, typer.Option("--memory", help="Measure one call's peak memory.")] = False,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="The fewest timed calls of each.", show_default="5; 3 with --model")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time a layer for at least this long per token count.")] = 2.0,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")
    ] = None,
) -> None:
    """Time a layer of experts, or a whole model, beside transformers' grouped_mm."""
    if model is not None and (preset or backward or formats or memory):
        fail("--model cannot be combined with --preset, --backward, --formats or --memory")
    if memory and backward:
        fail("--memory measures a call with no gradient; --backward alone shows what backward keeps")
    if group_size not in INT4_GROUP_SIZES:
        fail(f"--group-size must be one of {INT4_GROUP_SIZES}, but is {group_size}")
    if json_file is not None and not os.access(json_file.parent, os.W_OK):
        fail(f"--json cannot write in {json_file.parent}")
    counts = _token_counts(tokens or ("512" if model is not None else "32768" if memory else "1,8,64,512"))
    if len(counts) > 1 and (memory or model is not None):
        fail("--tokens takes one count with --model or --memory")
    chosen_formats = [format.strip() for format in formats.split(",")] if formats else []

    with reporting_errors():
        backend = get_backend(device)
        layer = parse_layer(preset or DEFAULT_PRESET)
        torch.manual_seed(0)
        subject = f"{preset or DEFAULT_PRESET} ({layer})" if model is None else model
        report: dict[str, Any] = {"layer": asdict(layer)} if model is None else {"model": model}
        out.print(f"{subject}, {dtype.value}{', forward plus backward' if backward else ''}\n", soft_wrap=True)
        if model is not None:
            require_transformers("moe-hal bench --model")
            from moe_hal.bench.model import bench_model

            with _progress() as progress:
                result = bench_model(model, counts[0], new_tokens, dtype.torch_dtype, device, rounds or 3, progress)
            bench_tables.show_model(result)
            report["results"] = [asdict(result)]
        elif memory:
            with _progress() as progress:
                peaks = bench_memory(
                    layer, counts[0], dtype.torch_dtype, device, chosen_formats or ["dense"], group_size, progress
                )
            bench_tables.show_memory(peaks)
            report["results"] = [asdict(peak) for peak in peaks]
        else:
            settings = LayerSettings(
                layer, counts, dtype.torch_dtype, device, backward, chosen_formats, group_size, rounds or 5, seconds
            )
            with _progress() as progress:
                rows = bench_layer(settings, progress)
            bench_tables.show_layer(rows)
            if not formats and find_spec("transformers") is None:
                out.print("To time transformers' grouped_mm too: pip install 'moe-hal[transformers]'")
            report["results"] = [asdict(row) for row in rows]
        out.print(f"backend: {describe(backend)}, {torch.get_num_threads()} threads", soft_wrap=True)
        if json_file is not None:
            options = {"dtype": dtype.value, "backward": backward, "group_size": group_size}
            json_file.write_text(json.dumps({**_environment(backend), **options, **report}, indent=2) + "\n")


def _token_counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        fail(f"--tokens must be positive counts with commas between, like 1,64,512, but is {text!r}")
    return list(dict.fromkeys(map(int, parts)))


def _environment(backend: Backend) -> dict[str, Any]:
    packages = [DISTRIBUTION, "torch", *(["transformers"] if find_spec("transformers") else [])]
    return {
        "backend": backend.name,
        "detail": backend.kernels.detail,
        "emulated": backend.emulated,
        "stand_ins": list(backend.dispatcher.stand_ins),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
        "versions": {package: metadata.version(package) for package in packages},
    }


@contextmanager
def _progress() -> Iterator[Progress]:
    """One line that is redrawn, or in a log, a new line now and then. A spinner's thread would disturb the timings."""
    last_stage, last_time = None, 0.0

    def show(message: str) -> None:
        nonlocal last_stage, last_time
        stage = message.partition("round")[0]
        if stage == last_stage and time.monotonic() - last_time < (0.2 if err.is_terminal else 10):
            return
        last_stage, last_time = stage, time.monotonic()
        if err.is_terminal:
            live.update(message, refresh=True)
        else:
            err.print(message)

    with Live(console=err, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield show
