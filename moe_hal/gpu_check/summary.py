"""The log as text for people. What matters most comes last, where the end of a long output still shows it."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from moe_hal.gpu_check import goals
from moe_hal.gpu_check.benchmark import EAGER, REPLAYED, TILING_TIMINGS, TIMINGS, job_name
from moe_hal.gpu_check.cpu_experts import CPU_EXPERTS
from moe_hal.gpu_check.goals import microseconds, percent_of_copy, teraflops
from moe_hal.gpu_check.log import FILE, Log, Result, StageLog

_FAILURES_SHOWN = 10
_WIDTH = 120


def summary(log: Log) -> str:
    console = Console(file=(text := io.StringIO()), width=_WIDTH, markup=False, emoji=False, color_system=None)
    for device in dict.fromkeys(device for device, _ in log.stages):
        for piece in _pieces(log, device):
            console.print(piece)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()) + "\n"


def first_line(result: Result) -> str:
    return f"{result['outcome']}: {result.get('message') or ''}".partition("\n")[0].removesuffix(": ")


def _pieces(log: Log, device: str) -> Iterator[object]:
    stages = {stage: found for (owner, stage), found in log.stages.items() if owner == device}
    yield f"\n== {device} =="
    if beside := log.passes(device, CPU_EXPERTS.name):
        table = _table("with the experts on the CPU", "eager µs" + ", EMULATED" * stages[CPU_EXPERTS.name].emulated)
        for cell, timing in beside.items():
            table.add_row(cell, f"{microseconds(timing):.1f}")
        yield table
    if timings := log.passes(device, TIMINGS.name):
        found = stages[TIMINGS.name]
        yield f"{found.layer}, in bf16" + "; EMULATED, so no time here is a card's" * found.emulated
        gains = _gains(log.passes(device, TILING_TIMINGS.name))
        if gains:
            yield _tilings_table(gains)
        yield _timings_table(timings, gains)
        yield _goals_table(timings if found.layer == str(goals.LAYER) and not found.emulated else {})
    for stage, found in stages.items():
        yield from _verdict(stage, found)


def _gains(timings: dict[str, Result]) -> dict[str, dict[str, float]]:
    """For each cell, how many times as fast as the rule each alternative is, the fastest first."""
    gains: dict[str, dict[str, float]] = defaultdict(dict)
    for job, timing in timings.items():
        cell, tiling = job.split(": ", 1)
        gains[cell][tiling] = timing["rule_seconds"]["median"] / timing["call_seconds"]["median"]
    return {cell: dict(sorted(found.items(), key=lambda each: -each[1])) for cell, found in gains.items()}


def _tilings_table(gains: dict[str, dict[str, float]]) -> Table:
    table = _table("call", "each alternative tiling's speed, where the rule's is 1")
    for cell, found in gains.items():
        table.add_row(cell, ", ".join(f"{tiling} {gain:.2f}" for tiling, gain in found.items()))
    return table


def _timings_table(timings: dict[str, Result], gains: dict[str, dict[str, float]]) -> Table:
    table = _table("call", "eager µs", "replayed µs", "TFLOP/s", "of matmul", "of copy", "best alternative")
    for cell in dict.fromkeys(job.split(": ", 1)[0] for job in timings):
        eager, replayed = (timings.get(job_name(cell, way)) for way in (EAGER, REPLAYED))
        best = replayed or eager or {}
        times = [f"{microseconds(timing):.1f}" if timing else "" for timing in (eager, replayed)]
        shares = ["", ""]
        if "copy_bandwidth" in best:
            shares = [f"{1e12 * teraflops(best) / best['dense_flops_per_second']:.0%}", f"{percent_of_copy(best):.0f}%"]
        alternative = next((f"{tiling} {gain:.2f}" for tiling, gain in gains.get(cell, {}).items()), "")
        table.add_row(cell, *times, f"{teraflops(best):.4g}", *shares, alternative)
    return table


def _goals_table(timings: dict[str, Result]) -> Table:
    table = _table("replayed call", "goal on an H100", "measured", "")
    for goal in goals.GOALS:
        timing = timings.get(job_name(goal.cell, REPLAYED))
        found = ("", "not measured")
        if timing is not None:
            found = f"{goal.figure(timing):.1f}", "met" if goal.is_met(timing) else "missed"
        side = "at most" if goal.is_ceiling else "at least"
        table.add_row(str(goal.cell), f"{side} {goal.bound} {goal.unit}", *found)
    return table


def _verdict(stage: str, found: StageLog) -> Iterator[str]:
    counts = Counter(result["outcome"] for result in found.results.values())
    counts["not run"] = len(found.pending)
    words = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    where = f" ({found.backend}{', EMULATED' * found.emulated})" if found.backend else ""
    yield f"{stage}{where}: {words or ('not run' if found.jobs is None else 'nothing to run')}"
    if found.error is not None:
        yield f"  a worker could not start: {found.error}"
    for job, result in list(found.failures.items())[:_FAILURES_SHOWN]:
        yield f"  {job} {first_line(result)}"
    if len(found.failures) > _FAILURES_SHOWN:
        yield f"  {FILE} has the rest"


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
