"""`moe-hal bench`."""

import json
import os
import platform
import time
from collections.abc import Iterator, Sequence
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
from moe_hal.bench.lora import USUAL_CASES, bench_lora
from moe_hal.bench.memory import bench_memory
from moe_hal.bench.operators import bench_operators
from moe_hal.bench.overhead import bench_overhead
from moe_hal.bench.peers import PEERS, installed_peers
from moe_hal.bench.presets import DEFAULT_PRESET, PRESETS, parse_layer
from moe_hal.bench.storage import Storage
from moe_hal.bench.sweep.measure import SweepResult, bench_sweep
from moe_hal.bench.sweep.plan import SweepSettings
from moe_hal.bench.timing import Progress
from moe_hal.cli import bench_tables
from moe_hal.cli.common import (
    DeviceOption,
    Dtype,
    check_fits,
    comma_separated,
    describe,
    err,
    fail,
    finite,
    out,
    reporting_errors,
    require_transformers,
    token_counts,
)
from moe_hal.cli.generate import CompileOption, QuantizeDenseOption, QuantizeTiedOption, dense_recipe
from moe_hal.weights.formats import FORMATS, INTEGER_GROUP_SIZES


def bench(
    preset: Annotated[
        str | None, typer.Option(help=f"The layer: {', '.join(PRESETS)}; or H,I,E,K.", show_default=DEFAULT_PRESET)
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts.", show_default="1,8,64,512; 512 with --model; 32768 with --memory")
    ] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="Of the activations and dense weights.", show_default="bf16")
    ] = None,
    device: DeviceOption = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time forward plus backward.")] = False,
    formats: Annotated[str | None, typer.Option(help=f"Also time weights in any of {','.join(FORMATS)}.")] = None,
    group_size: Annotated[
        str | None, typer.Option(help="The columns that share an int4 scale; or several, as 32,128.", show_default="32")
    ] = None,
    quantize_activations: Annotated[
        bool, typer.Option("--quantize-activations", help="Also time quantised weights with 8-bit activations.")
    ] = False,
    skewed: Annotated[bool, typer.Option("--skewed", help="Send most tokens to a few experts.")] = False,
    peers: Annotated[
        str | None, typer.Option(help=f"Any of {','.join(PEERS)}; '' for none.", show_default="those installed")
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Find the calls that are furthest from their limit.")] = False,
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Time adapters beside the frozen layer and PEFT.")
    ] = None,
    operators: Annotated[bool, typer.Option("--operators", help="Time each operator beside plain PyTorch.")] = False,
    overhead: Annotated[bool, typer.Option("--overhead", help="Time a call's own cost, on tiny tensors.")] = False,
    model: Annotated[str | None, typer.Option(help="Time this whole model: a folder, or a name on the Hub.")] = None,
    new_tokens: Annotated[int, typer.Option(min=2, help="How many tokens --model generates.")] = 32,
    quantize_dense: QuantizeDenseOption = None,
    quantize_tied: QuantizeTiedOption = False,
    compile: CompileOption = False,
    memory: Annotated[bool, typer.Option("--memory", help="Measure one call's peak memory.")] = False,
    rounds: Annotated[
        int | None,
        typer.Option(min=1, help="The fewest timed calls of each.", show_default="5; 3 with --model or --sweep"),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            callback=finite,
            help="Time a layer for at least this long per token count.",
            show_default="2; 0.2 with --sweep",
        ),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")
    ] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw a layer's times in this image.")] = None,
) -> None:
    """Time a layer of experts, its operators or a whole model, beside other libraries."""
    others = preset, tokens, backward, formats, skewed, peers is not None, operators, model, memory, chart
    if overhead and any(others):
        fail("--overhead has its own tensors, and cannot be combined with the options of a layer or a model")
    if sweep and (overhead or operators or memory or model is not None or chart or peers is not None):
        fail("--sweep cannot be combined with --overhead, --operators, --memory, --model, --chart or --peers")
    other_modes = sweep, overhead, operators, memory, model is not None, chart, peers is not None, quantize_activations
    if lora is not None and any(other_modes):
        fail("--lora cannot be combined with another mode, or with --chart, --peers or --quantize-activations")
    if model is not None and (preset or backward or memory or operators or skewed):
        fail("--model cannot be combined with the options of a layer, such as --preset or --backward")
    if model is not None and len(comma_separated(formats or "")) > 1:
        fail("--formats takes one format with --model")
    dense = dense_recipe(quantize_dense, quantize_tied)
    if model is None and (dense or compile):
        fail("--quantize-dense and --compile need --model")
    if memory and (backward or operators):
        fail("--memory measures a call of the experts with no gradient; --backward alone shows what backward keeps")
    if operators and (backward or formats or quantize_activations):
        fail("--operators cannot be combined with --backward, --formats or --quantize-activations")
    is_dense_only = comma_separated(formats) == ["dense"] if formats else not (overhead or model or sweep)
    if quantize_activations and is_dense_only and not dense:
        fail("--quantize-activations needs quantised weights, such as --formats int4")
    if (chart or peers is not None) and (model is not None or memory or operators):
        fail("--chart and --peers cannot be combined with --model, --memory or --operators")
    if chart is not None and (chart.suffix not in (".png", ".svg", ".pdf") or find_spec("matplotlib") is None):
        fail("--chart takes a .png, .svg or .pdf file, and needs matplotlib: pip install 'moe-hal[bench]'")
    group_sizes = _group_sizes(group_size or "32")
    for option, file in (("--json", json_file), ("--chart", chart)):
        if file is not None and not os.access(file.parent, os.W_OK):
            fail(f"{option} cannot write in {file.parent}")
    counts = token_counts(tokens or ("512" if model is not None else "32768" if memory else "1,8,64,512"))
    if len(group_sizes) > 1 and model is not None:
        fail("--group-size takes one size with --model")
    if len(counts) > 1 and (memory or model is not None):
        fail("--tokens takes one count with --model or --memory")

    float_type = dtype or Dtype.bf16

    with reporting_errors():
        backend = get_backend(device)
        if quantize_activations:
            rounded = ", ".join(backend.kernels.quantizes_activations) or "no"
            out.print(f"{backend.name} rounds activations to 8 bits with {rounded} weights.")
        torch.manual_seed(0)
        if sweep:
            narrowed = SweepSettings(
                preset=preset,
                tokens=counts if tokens else (),
                formats=comma_separated(formats or ""),
                group_sizes=group_sizes if group_size else (),
                dtypes=[dtype.torch_dtype] if dtype else (),
                backward=backward,
                quantize_activations=quantize_activations,
                skewed=skewed,
                device=device,
                rounds=rounds or SweepSettings.rounds,
                seconds=SweepSettings.seconds if seconds is None else seconds,
            )
            _sweep(narrowed, backend, json_file)
            return
        settings = LayerSettings(
            layer=parse_layer(preset or DEFAULT_PRESET),
            tokens=counts,
            dtype=float_type.torch_dtype,
            device=device,
            backward=backward,
            formats=comma_separated(formats or ""),
            group_sizes=group_sizes,
            quantize_activations=quantize_activations,
            rounds=rounds or (5 if model is None else 3),
            seconds=LayerSettings.seconds if seconds is None else seconds,
            peers=installed_peers() if peers is None else comma_separated(peers),
            skewed=skewed,
        )
        if model is None and not overhead:
            check_fits(settings.layer, max(counts), settings.dtype, backend.device)
        subject = f"{preset or DEFAULT_PRESET} ({settings.layer})" if model is None else model
        subject = "one token through tiny layers" if overhead else subject
        subject = subject if lora is None else f"{subject}, adapters of rank {lora}"
        title = ", ".join(
            [subject, float_type.value, *["forward plus backward"] * backward, *["skewed routing"] * skewed]
        )
        out.print(f"{title}\n", soft_wrap=True)
        if model is not None:
            results = _time_model(model, new_tokens, dense, compile, settings)
        elif lora is not None:
            usual = [case for case in USUAL_CASES if case[1] or not backward]
            results = _time_lora(settings, lora, [(count, backward) for count in counts] if tokens else usual)
        elif overhead:
            results = _time_overhead(settings)
        else:
            results = (_measure_memory if memory else _time_operators if operators else _time_layer)(settings)

        where = _where(backend)
        out.print(where, soft_wrap=True)
        if json_file is not None:
            report = {
                **_environment(backend),
                **({} if overhead else {"layer": asdict(settings.layer)} if model is None else {"model": model}),
                "dtype": float_type.value,
                "backward": backward,
                "skewed": skewed,
                "group_size": group_sizes[0],
                "quantize_activations": quantize_activations,
            }
            _write_json(json_file, report, results)
        if chart is not None:
            from moe_hal.bench.chart import draw_chart

            draw_chart(list(results), f"{title}; {where}", chart)


def _sweep(settings: SweepSettings, backend: Backend, json_file: Path | None) -> None:
    """Whatever ends it early, the cells that were measured are shown, and are in the file."""
    results: list[SweepResult] = []
    report = {**_environment(backend), "skewed": settings.skewed, "complete": False}
    try:
        with _progress() as progress:
            for cells in bench_sweep(settings, progress):
                results += cells
                if json_file is not None:
                    _write_json(json_file, report, results)
        report["complete"] = True
    finally:
        if results and json_file is not None:
            _write_json(json_file, report, results)
        if results:
            bench_tables.show_sweep(results)
            out.print(_where(backend), soft_wrap=True)


def _time_layer(settings: LayerSettings) -> Sequence[Any]:
    with _progress() as progress:
        results = bench_layer(settings, progress)
    bench_tables.show_layer(results)
    if find_spec("transformers") is None:
        out.print("To time transformers' grouped_mm too: pip install 'moe-hal[transformers]'")
    return results


def _time_lora(settings: LayerSettings, rank: int, cases: Sequence[tuple[int, bool]]) -> Sequence[Any]:
    with _progress() as progress:
        results = bench_lora(settings, rank, cases, progress)
    bench_tables.show_lora(results)
    if find_spec("peft") is None:
        out.print("To time PEFT's own path too: pip install 'moe-hal[peft]'")
    return results


def _time_operators(settings: LayerSettings) -> Sequence[Any]:
    with _progress() as progress:
        results = bench_operators(settings, progress)
    bench_tables.show_operators(results)
    return results


def _time_overhead(settings: LayerSettings) -> Sequence[Any]:
    with _progress() as progress:
        results = bench_overhead(settings, progress)
    bench_tables.show_overhead(results)
    return results


def _measure_memory(settings: LayerSettings) -> Sequence[Any]:
    layer, (tokens,), storages = settings.layer, settings.tokens, settings.storages or [Storage()]
    with _progress() as progress:
        results = bench_memory(
            layer, tokens, settings.dtype, settings.device, storages, settings.quantize_activations, progress
        )
    bench_tables.show_memory(results)
    return results


def _time_model(
    name: str, new_tokens: int, dense: dict[str, Any], compile: bool, layer: LayerSettings
) -> Sequence[Any]:
    require_transformers("moe-hal bench --model")
    from moe_hal.bench.model import ModelSettings, bench_model

    experts: dict[str, Any] = {"format": layer.formats[0]} if set(layer.formats) - {"dense"} else {}
    if experts.get("format") == "int4":
        experts["group_size"] = layer.group_sizes[0]
    settings = ModelSettings(
        name=name,
        prompt_tokens=layer.tokens[0],
        new_tokens=new_tokens,
        dtype=layer.dtype,
        device=layer.device,
        rounds=layer.rounds,
        experts=experts,
        dense=dense,
        quantize_activations=layer.quantize_activations,
        compile=compile,
    )
    with _progress() as progress:
        result = bench_model(settings, progress)
    bench_tables.show_model(result)
    return [result]


def _group_sizes(text: str) -> list[int]:
    sizes = comma_separated(text)
    if not sizes or not set(sizes) <= set(map(str, INTEGER_GROUP_SIZES)):
        fail(f"--group-size must be one of {INTEGER_GROUP_SIZES}, or several with commas between, but is {text}")
    return list(map(int, sizes))


def _where(backend: Backend) -> str:
    return f"backend: {describe(backend)}, {torch.get_num_threads()} threads"


def _write_json(file: Path, report: dict[str, Any], results: Sequence[Any]) -> None:
    file.write_text(json.dumps({**report, "results": [asdict(result) for result in results]}, indent=2) + "\n")


def _environment(backend: Backend) -> dict[str, Any]:
    # vLLM's CPU builds go by more than one distribution name.
    distributions = metadata.packages_distributions()
    packages = [DISTRIBUTION, "torch", *(name for peer in installed_peers() for name in distributions.get(peer, []))]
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
