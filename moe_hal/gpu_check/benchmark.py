"""The stages of the smoke test and the benchmark.

Compiling takes far longer than timing. So every call is first checked by workers that share the card, which fills the
compiler's cache, and those that were right are then timed by one worker alone.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cache, partial
from statistics import mean

from moe_hal.backend.selection import get_backend
from moe_hal.bench.graphs import can_capture, time_eagerly, time_replays
from moe_hal.bench.limits import baselines
from moe_hal.bench.timing import Spread
from moe_hal.gpu_check.cells import DTYPE, Cell, Trial, cells, smoke_cells
from moe_hal.gpu_check.log import Log, Result
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.worker import Job, Serve, Stage

EAGER, REPLAYED = "eager", "replayed"
RULE = "rule"
_ROUNDS, _SECONDS = 7, 0.05

_baselines = cache(baselines)


def job_name(cell: object, variant: str) -> str:
    return f"{cell}: {variant}"


def _offer_smoke(settings: Settings, serve: Serve) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        get_backend(settings.device)
    jobs: dict[str, Job] = {str(cell): partial(_smoke, settings, cell) for cell in smoke_cells(settings)}
    # A backend whose matrix units fail their check warns and does without them, and would then pass everything.
    if complaints := [str(each.message) for each in caught if each.category is RuntimeWarning]:
        jobs["loading"] = lambda: {"outcome": "failed", "message": "; ".join(complaints)}
    serve(jobs)


def _smoke(settings: Settings, cell: Cell) -> Result:
    trial = _checked(settings, cell)
    if can_capture(trial.device):
        time_replays(trial.contender, trial.batches, rounds=1)
    return {}


def _offer_checks(settings: Settings, serve: Serve) -> None:
    serve({str(cell): partial(_check, settings, cell) for cell in cells(settings)})


def _check(settings: Settings, cell: Cell) -> Result:
    try:
        trial, tilings = _checked(settings, cell), get_backend(settings.device).kernels.tilings
    except ImportError as error:
        if not cell.peer:
            raise
        return {"outcome": "skipped", "message": f"this machine's {cell.peer} cannot be timed: {error}"}
    found = tilings.alternatives(trial.run) if tilings is not None and cell.is_tuned else {}
    return {"tilings": {name: list(map(str, each)) for name, each in found.items()}}


def _checked(settings: Settings, cell: Cell) -> Trial:
    stand_ins, trial = get_backend(settings.device).dispatcher.stand_ins, Trial(settings, cell)
    before = stand_ins.copy()
    trial.check()
    if stood_in := stand_ins - before:
        raise ValueError(f"the reference stood in for {', '.join(stood_in)}, so it was not timed")
    return trial


def _offer_timings(settings: Settings, serve: Serve) -> None:
    """Replay has jobs of its own, so that a device which fails to capture still gives eager times."""
    right = Log(settings.folder).passes(settings.device, CHECKS.name)
    captures = can_capture(get_backend(settings.device).device)
    jobs: dict[str, Job] = {}
    for cell in cells(settings):
        ways = (EAGER, REPLAYED) if captures and not (cell.backward or cell.peer) else (EAGER,)
        jobs |= {job_name(cell, way): partial(_time, settings, cell, way) for way in ways if str(cell) in right}
    serve(jobs)


def _time(settings: Settings, cell: Cell, way: str) -> Result:
    trial, layer = Trial(settings, cell), settings.layer
    return {
        "call_seconds": asdict(_seconds(settings, trial, way)),
        "flops": trial.contender.passes(cell.backward) * layer.flops(cell.tokens),
        "weight_bytes": mean(trial.contender.weight_bytes(batch, cell.backward) for batch in trial.batches),
        **({} if trial.device.type == "cpu" else asdict(_baselines(layer, cell.tokens, DTYPE, trial.device))),
    }


def _seconds(settings: Settings, trial: Trial, way: str) -> Spread:
    effort = (1, 0) if settings.emulate else (_ROUNDS, _SECONDS)
    if way == REPLAYED:
        return time_replays(trial.contender, trial.batches, *effort)
    return time_eagerly(trial.contender, trial.batches, trial.upstream, *effort)


def _alternatives(settings: Settings, log: Log) -> Iterator[tuple[Cell, str]]:
    checks = log.passes(settings.device, CHECKS.name)
    for cell in cells(settings):
        yield from ((cell, name) for name in checks.get(str(cell), {}).get("tilings", ()) if name != RULE)


def _offer_tiling_checks(settings: Settings, serve: Serve) -> None:
    alternatives = _alternatives(settings, Log(settings.folder))
    serve({job_name(*each): partial(_check_tiling, settings, *each) for each in alternatives})


def _check_tiling(settings: Settings, cell: Cell, tiling: str) -> Result:
    with _forced(settings, tiling):
        _checked(settings, cell)
    return {}


def _offer_tiling_timings(settings: Settings, serve: Serve) -> None:
    log, jobs = Log(settings.folder), {}
    right, timed = (log.passes(settings.device, stage.name) for stage in (TILING_CHECKS, TIMINGS))
    for cell, tiling in _alternatives(settings, log):
        if job_name(cell, tiling) in right:
            way = REPLAYED if job_name(cell, REPLAYED) in timed else EAGER
            jobs[job_name(cell, tiling)] = partial(_time_tiling, settings, cell, tiling, way)
    serve(jobs)


def _time_tiling(settings: Settings, cell: Cell, tiling: str, way: str) -> Result:
    """The rule is timed again beside each alternative, since a card's clock drifts as it warms."""
    trial = Trial(settings, cell)
    with _forced(settings, tiling):
        seconds = _seconds(settings, trial, way)
    return {"way": way, "call_seconds": asdict(seconds), "rule_seconds": asdict(_seconds(settings, trial, way))}


def _forced(settings: Settings, tiling: str) -> AbstractContextManager[None]:
    tilings = get_backend(settings.device).kernels.tilings
    return nullcontext() if tilings is None else tilings.forced(tiling)


SMOKE = Stage("smoke", "smoke", _offer_smoke, job_seconds=45)
CHECKS = Stage("checks", "bench", _offer_checks, job_seconds=120)
TIMINGS = Stage("timings", "bench", _offer_timings, job_seconds=30, alone=True)
TILING_CHECKS = Stage("tiling checks", "bench", _offer_tiling_checks, job_seconds=120)
TILING_TIMINGS = Stage("tiling timings", "bench", _offer_tiling_timings, job_seconds=30, alone=True)
