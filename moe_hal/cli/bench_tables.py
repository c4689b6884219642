"""How `moe-hal bench` shows its results."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from rich import box
from rich.table import Column, Table

from moe_hal.bench.contenders import OURS, OURS_QUANTIZING, label
from moe_hal.bench.layer import LayerResult
from moe_hal.bench.lora import LoraResult
from moe_hal.bench.memory import MemoryResult
from moe_hal.bench.operators import OperatorResult
from moe_hal.bench.overhead import OverheadResult
from moe_hal.bench.sweep.measure import SweepResult
from moe_hal.bench.timing import Spread
from moe_hal.cli.common import out

if TYPE_CHECKING:
    from moe_hal.bench.model import ModelResult

_MIB = 2**20
_WORST_CELLS = 25


def show_layer(results: list[LayerResult]) -> None:
    saves = results[0].saved_bytes is not None
    replays = any(row.replayed_seconds for row in results)
    extra = [*["saved MiB"] * saves, *["replayed ms"] * replays]
    table = _table("T", "contender", "ms", "±", "GB/s", "of limit", "GFLOP/s", "of peak", *extra)
    for _, rows in groupby(results, lambda row: row.tokens):
        for row in rows:
            table.add_row(
                str(row.tokens),
                row.label,
                _figure(1e3 * row.seconds.median),
                _half_range(row.seconds),
                _figure(row.bytes_per_second / 1e9),
                f"{row.bytes_per_second / row.read_bandwidth:.0%}",
                _figure(row.flops_per_second / 1e9),
                f"{row.flops_per_second / row.peak_flops_per_second:.0%}" if row.peak_flops_per_second else "",
                *([] if row.saved_bytes is None else [_figure(row.saved_bytes / _MIB)]),
                *([] if row.replayed_seconds is None else [_figure(1e3 * row.replayed_seconds.median)]),
            )
        table.add_section()
    out.print(table)
    out.print("Times are medians, and ± is half the interquartile range.")
    out.print(f"The limit is this run's memory read bandwidth: {_span(row.read_bandwidth for row in results)} GB/s.")
    if peaks := [row.peak_flops_per_second for row in results if row.peak_flops_per_second]:
        out.print(f"The peak is that of the backend's instructions for each row's arithmetic: {_span(peaks)} GFLOP/s.")
    _show_contenders(results)
    _show_speedups(results)
    _show_baselines(results)


def _show_contenders(results: list[LayerResult]) -> None:
    if all(row.format == "dense" for row in results):
        return
    table = _table(None, "contender", "weights", "activations")
    for row in {row.label: row for row in results}.values():
        table.add_row(row.label, row.weights, row.activations)
    out.print("", table)


def _show_speedups(results: list[LayerResult]) -> None:
    yardstick = next((row.label for row in results if row.is_yardstick), None)
    pairs: dict[str, list[str]] = {}
    over_yardstick: dict[str, list[str]] = {}
    for row in results:
        for rival, ratio in row.speedups.items():
            ratios, name = (over_yardstick, row.label) if rival == yardstick else (pairs, f"{row.label} over {rival}")
            ratios.setdefault(name, []).append(f"{ratio:.2f}x")
    for heading, ratios in (("speed-up", pairs), (f"speed-up over {yardstick}", over_yardstick)):
        table = _table(None, heading, *dict.fromkeys(f"T={row.tokens}" for row in results))
        for name, cells in ratios.items():
            table.add_row(name, *cells)
        if ratios:
            out.print("", table)


def show_sweep(results: list[SweepResult]) -> None:
    for backward in dict.fromkeys(row.backward for row in results):
        _show_over_usual([row for row in results if row.backward == backward and row.over_usual is not None])
    worst = sorted(results, key=lambda row: -row.over_limit)[:_WORST_CELLS]
    table = _table("T", "cell", "timed", "ms", "limit", "over it")
    for row in worst:
        table.add_row(
            str(row.tokens),
            f"{row.preset}\n  {_cell(row)}{', backward' * row.backward}",
            "all" if row.timed_tokens == row.tokens else f"1/{row.tokens / row.timed_tokens:.0f}",
            _figure(1e3 * row.seconds.median),
            "arithmetic" if (row.arithmetic_seconds or 0) > row.memory_seconds else "memory",
            f"{row.over_limit:.1f}x",
        )
    out.print(f"The {len(worst)} of {len(results)} cells that are furthest from their limit:", table)


def _show_over_usual(results: list[SweepResult]) -> None:
    if not results:
        return
    counts = sorted({row.tokens for row in results})
    table = _table(None, "cell", *(f"T={tokens}" for tokens in counts))
    for preset, rows in groupby(results, lambda row: row.preset):
        ratios: dict[str, dict[int, str]] = {}
        for row in rows:
            ratios.setdefault(_cell(row), {})[row.tokens] = f"{row.over_usual:.2f}x"
        table.add_row(preset)
        for name, cells in ratios.items():
            table.add_row(f"  {name}", *(cells.get(tokens, "") for tokens in counts))
    direction = "forward plus backward" if results[0].backward else "forward"
    out.print(f"Time over that of the format's usual cell, {direction}:", table, "")


def _cell(row: SweepResult) -> str:
    return f"{row.weights}, {row.dtype}{', a8' * row.quantize_activations}"


def show_lora(results: list[LoraResult]) -> None:
    table = _table("T", "contender", "ms", "±", "over frozen", "saved MiB", "of PEFT's")
    for _, rows in groupby(results, lambda row: row.tokens):
        for row in rows:
            table.add_row(
                f"{row.tokens}{' + backward' * row.backward}",
                label(row.contender, row.weights),
                _figure(1e3 * row.seconds.median),
                _half_range(row.seconds),
                f"{row.over_frozen:.2f}x",
                "" if row.saved_bytes is None else _figure(row.saved_bytes / _MIB),
                "" if row.of_peft_bytes is None else f"{row.of_peft_bytes:.0%}",
            )
        table.add_section()
    out.print(table)


def show_operators(results: list[OperatorResult]) -> None:
    table = _table("T", "operator", "µs", "±", "PyTorch µs", "±", "speed-up", "copy µs")
    for _, rows in groupby(results, lambda row: row.tokens):
        for row in rows:
            times = [cell for each in (row.ours, row.plain) for cell in (_figure(1e6 * each.median), _half_range(each))]
            copy = "" if row.copy is None else _figure(1e6 * row.copy.median)
            table.add_row(str(row.tokens), row.operator, *times, f"{row.plain.median / row.ours.median:.2f}x", copy)
        table.add_section()
    out.print(table)


def show_overhead(results: list[OverheadResult]) -> None:
    table = _table("call", "µs", "±", "units")
    for row in results:
        table.add_row(row.call, _figure(1e6 * row.seconds.median), _half_range(row.seconds), f"{row.units.median:.2f}")
    out.print(table)


def _show_baselines(results: list[LayerResult]) -> None:
    table = _table("T", "contender", "copy GB/s", "of copy", "dense matmul GFLOP/s", "of dense")
    for row in results:
        if row.baselines is not None and row.contender in (OURS, OURS_QUANTIZING):
            table.add_row(
                str(row.tokens),
                row.label,
                _figure(row.baselines.copy_bandwidth / 1e9),
                f"{row.bytes_per_second / row.baselines.copy_bandwidth:.0%}",
                _figure(row.baselines.dense_flops_per_second / 1e9),
                f"{row.flops_per_second / row.baselines.dense_flops_per_second:.0%}",
            )
    if table.row_count:
        out.print("\nmoe_hal beside a device copy, and one dense matmul with the work of a forward call:", table)


def show_model(result: ModelResult) -> None:
    table = _table(None, "tokens/s", "prefill", "±", "gain", "decode", "±", "gain")
    first, second, *_ = result.prefill
    for name in result.prefill:
        cells: list[str] = []
        for rates in (result.prefill, result.decode):
            rate = rates[name]
            cells += _figure(rate.median), _half_range(rate), f"{rate.median / rates[first].median:.2f}x"
        table.add_row(name, *cells)
    out.print(table)
    out.print(f"A prompt of {result.prompt_tokens} tokens, then {result.new_tokens - 1} decoding steps.")
    same, count, pair = result.agreeing_tokens, result.new_tokens, f"between {first} and {second}"
    if same == count:
        out.print(f"All {count} greedy tokens agree {pair}.")
    else:
        out.print(f"The greedy tokens differ after the first {same} of {count}, {pair}.")


def show_memory(results: list[MemoryResult]) -> None:
    table = _table("T", "weights", "output MiB", "peak MiB beyond inputs and output")
    for row in results:
        table.add_row(str(row.tokens), row.weights, f"{row.output_bytes / _MIB:.1f}", f"{row.extra_bytes / _MIB:.1f}")
    out.print(table)


def _table(count: str | None, label: str, *figures: str) -> Table:
    """On a narrow terminal, headings wrap and figures fold; none is cut short."""
    columns = [
        Column(name, justify="left" if name == label else "right", overflow="fold", no_wrap=name == label)
        for name in (count, label, *figures)
        if name is not None
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)


def _figure(value: float) -> str:
    """At least three significant digits, for values from 0.1."""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _half_range(values: Spread) -> str:
    return f"{(values.high - values.low) / 2 / values.median:.0%}" if values.samples > 1 else ""


def _span(rates: Iterable[float]) -> str:
    """The range of some rates, in billions."""
    ordered = sorted(rates)
    return " to ".join(dict.fromkeys(_figure(rate / 1e9) for rate in (ordered[0], ordered[-1])))
