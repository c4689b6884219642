"""Runs the stages in turn, on each backend, and keeps the summary up to date."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from moe_hal.gpu_check import benchmark, cpu_experts, suite
from moe_hal.gpu_check.log import GOOD_OUTCOMES, Log, Result
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.summary import first_line, summary
from moe_hal.gpu_check.supervisor import Supervisor
from moe_hal.gpu_check.worker import Stage

SUMMARY_FILE = "summary.txt"
STAGES = (
    *(benchmark.SMOKE, benchmark.CHECKS, benchmark.TIMINGS, benchmark.TILING_CHECKS, benchmark.TILING_TIMINGS),
    *(cpu_experts.CPU_EXPERTS, suite.CASES, suite.REPORT),
)
PARTS = tuple(dict.fromkeys(stage.part for stage in STAGES))

_SECONDS_BETWEEN_NOTES = 5


class Check:
    """The chosen parts on each of these backends, which share one folder. `say` takes each line of progress."""

    def __init__(self, backends: Sequence[Settings], parts: Sequence[str], say: Callable[[str], object]) -> None:
        self._steps = [(settings, stage) for settings in backends for stage in STAGES if stage.part in parts]
        self._folder, self._say = backends[0].folder, say
        self._folder.mkdir(parents=True, exist_ok=True)
        self._log = Log(self._folder)
        self._last_note = time.monotonic()

    @property
    def finished(self) -> bool:
        return all(self._log.stages[settings.device, stage.name].finished for settings, stage in self._steps)

    @property
    def failed(self) -> bool:
        stages = [self._log.stages[settings.device, stage.name] for settings, stage in self._steps]
        return any(found.failures or found.error is not None for found in stages)

    def run(self, seconds: float, resume: bool) -> None:
        deadline = time.monotonic() + seconds
        # All at once, or a run that is cut short would leave an older one's results to be taken for its own.
        for settings, stage in self._steps:
            self._begin(settings, stage, resume)
        unloadable = set()
        try:
            for settings, stage in self._steps:
                found = self._log.stages[settings.device, stage.name]
                if settings.device in unloadable or time.monotonic() >= deadline:
                    continue
                self._say(f"{settings.device}: {stage.name}")
                Supervisor(stage, settings, self._log, partial(self._note, settings.device, stage)).run(deadline)
                if found.jobs is None:
                    unloadable.add(settings.device)
                self._write_summary()
        finally:
            self._say(self._write_summary())

    def _begin(self, settings: Settings, stage: Stage, resume: bool) -> None:
        layer, before = str(settings.layer), self._log.stages.get((settings.device, stage.name))
        if resume and stage.resumable and before and (before.layer, before.emulated) == (layer, settings.emulate):
            # Other options, or more results from the stages before it, may give it more jobs.
            self._log.add(settings.device, stage.name, "update", jobs=None, error=None)
        else:
            self._log.add(settings.device, stage.name, "begin", layer=layer, emulated=settings.emulate)

    def _note(self, device: str, stage: Stage, job: str, result: Result) -> None:
        if result["outcome"] not in GOOD_OUTCOMES or stage is benchmark.SMOKE:
            self._say(f"  {job} {first_line(result)}")
        if time.monotonic() - self._last_note >= _SECONDS_BETWEEN_NOTES:
            self._say(f"  {len(self._log.stages[device, stage.name].pending)} to go")
            self._write_summary()
            self._last_note = time.monotonic()

    def _write_summary(self) -> str:
        text, draft = summary(self._log), self._folder / f"{SUMMARY_FILE}.new"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self._folder / SUMMARY_FILE)
        return text
