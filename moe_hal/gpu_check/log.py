"""The results, as a file of JSON lines that only grows. Whatever ends a run, all that it had found is there."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FILE = "results.jsonl"
GOOD_OUTCOMES = ("passed", "skipped")

# What a job found: its `outcome`, the `seconds` that it took, a `message` if it did not pass, and its own figures.
Result = dict[str, Any]


@dataclass
class StageLog:
    """One stage on one backend.

    Attributes:
        layer: With `emulated`, what results must share if they are to stand side by side.
        jobs: Their names, or None until a worker has listed them.
        error: Why a worker could not start.
    """

    layer: str
    emulated: bool
    backend: str = ""
    jobs: list[str] | None = None
    error: str | None = None
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def pending(self) -> list[str]:
        return [job for job in self.jobs or () if job not in self.results]

    @property
    def passes(self) -> dict[str, Result]:
        return {job: result for job, result in self.results.items() if result["outcome"] == "passed"}

    @property
    def failures(self) -> dict[str, Result]:
        return {job: result for job, result in self.results.items() if result["outcome"] not in GOOD_OUTCOMES}

    @property
    def finished(self) -> bool:
        return self.jobs is not None and not self.pending


class Log:
    """Reads what the folder holds already, so that a check can be run in parts."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self.stages: dict[tuple[str, str], StageLog] = {}
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        self._cut_short = bool(text) and not text.endswith("\n")
        for line in text.splitlines():
            with suppress(json.JSONDecodeError):  # The line that was being written when a run was killed.
                self._apply(**json.loads(line))

    def add(self, device: str, stage: str, event: str, **fields: Any) -> None:
        """An event is `begin`, which forgets the stage's past, `update`, or a job's `result`."""
        record = {"device": device, "stage": stage, "event": event, **fields}
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" * self._cut_short + json.dumps(record) + "\n")
        self._cut_short = False
        self._apply(**record)

    def passes(self, device: str, stage: str) -> dict[str, Result]:
        return self.stages[device, stage].passes if (device, stage) in self.stages else {}

    def _apply(self, device: str, stage: str, event: str, **fields: Any) -> None:
        if event == "begin":
            self.stages[device, stage] = StageLog(**fields)
        elif event == "update":
            vars(self.stages[device, stage]).update(fields)
        else:
            self.stages[device, stage].results[fields.pop("job")] = fields
