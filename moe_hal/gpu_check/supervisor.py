"""Hands a stage's jobs to workers, and replaces a worker that faults, crashes or hangs. It never uses the card."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from moe_hal.gpu_check.log import Log, Result
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.worker import OUTPUT_FILE, Stage, work

# Loading a backend may build it.
_STARTING_SECONDS = 900
_EMULATED_JOB_SECONDS = 900
_DYING_SECONDS = 5
_LONGEST_WAIT = 3600  # The system call takes no more than 24 days.
_OUTCOMES_THAT_END_A_WORKER = ("faulted", "crashed", "timed out")

# Workers are forked from a process that has imported torch, and has done nothing else with it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


class _Worker:
    """`job` is None while it starts. It is taken to hang at the time `due`."""

    def __init__(self, stage: Stage, settings: Settings, scratch: str, threads: int) -> None:
        self.connection, theirs = _context.Pipe()
        self._process = _context.Process(target=work, args=(stage, settings, theirs, scratch, threads))
        self._process.start()
        theirs.close()
        self.job: str | None = None
        self.due = time.monotonic() + _STARTING_SECONDS

    def give(self, job: str, seconds: float) -> None:
        self.job, self.due = job, time.monotonic() + seconds
        with suppress(OSError):  # It has just died, which `receive` will tell.
            self.connection.send(job)

    def receive(self) -> tuple[str, Any]:
        try:
            message: tuple[str, Any] = self.connection.recv()
        except (EOFError, OSError):
            self._process.join(_DYING_SECONDS)
            return self.loss("crashed", f"the process ended with status {self._process.exitcode}")
        return message

    def interrupt(self) -> tuple[str, Any]:
        self._process.terminate()
        self._process.join(_DYING_SECONDS)
        return self.loss("timed out", "it gave no answer in time")

    def loss(self, outcome: str, reason: str) -> tuple[str, Any]:
        message = f"{reason}; see {OUTPUT_FILE}"
        return ("error", message) if self.job is None else ("result", {"outcome": outcome, "message": message})

    def kill(self) -> None:
        assert self._process.pid is not None
        with suppress(ProcessLookupError):  # It has gone, or has no group of its own yet.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(_DYING_SECONDS)  # One that is stuck in a driver may never end.
        self.connection.close()


class Supervisor:
    """Runs the jobs of one stage that have no result in the log yet. `on_result` hears of each once it is logged."""

    def __init__(self, stage: Stage, settings: Settings, log: Log, on_result: Callable[[str, Result], object]) -> None:
        self._stage, self._settings, self._log, self._on_result = stage, settings, log, on_result
        self._most_workers = 1 if stage.alone else settings.workers
        self._job_seconds = settings.job_seconds or (_EMULATED_JOB_SECONDS if settings.emulate else stage.job_seconds)
        self._workers: list[_Worker] = []
        self._waiting: list[str] | None = None
        self._scratch = ""

    def run(self, deadline: float) -> None:
        """Jobs that are in hand at the deadline get no result, so a later run takes them up."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as self._scratch:
            try:
                self._start()  # Alone at first, since it may build the backend, and only it can list the jobs.
                while self._workers and time.monotonic() < deadline:
                    self._attend(deadline)
            finally:
                for worker in self._workers:
                    worker.kill()

    def _attend(self, deadline: float) -> None:
        soonest = min(deadline, *(worker.due for worker in self._workers))
        wait([worker.connection for worker in self._workers], min(max(soonest - time.monotonic(), 0), _LONGEST_WAIT))
        for worker in list(self._workers):
            if worker.connection.poll():
                self._handle(worker, *worker.receive())
            elif time.monotonic() >= worker.due:
                self._handle(worker, *worker.interrupt())

    def _handle(self, worker: _Worker, kind: str, content: Any) -> None:
        if kind == "error":  # It is not replaced, or a card that is gone for good would keep the run going for ever.
            self._add("update", error=content)
            self._end(worker)
            return
        if kind == "jobs" and self._waiting is None:
            self._begin(*content)
        if kind == "result":
            self._add("result", job=worker.job, **content)
            self._on_result(str(worker.job), content)
        spent = kind == "result" and content["outcome"] in _OUTCOMES_THAT_END_A_WORKER
        if self._waiting and not spent:
            worker.give(self._waiting.pop(0), self._job_seconds)
            return
        self._end(worker)
        if self._waiting:
            self._start()

    def _begin(self, jobs: list[str], backend: str) -> None:
        self._add("update", jobs=jobs, backend=backend, error=None)
        self._waiting = self._log.stages[self._settings.device, self._stage.name].pending
        for _ in range(min(self._most_workers, len(self._waiting)) - 1):
            self._start()

    def _start(self) -> None:
        threads = max(cores() // self._most_workers, 1)
        self._workers.append(_Worker(self._stage, self._settings, self._scratch, threads))

    def _end(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.kill()

    def _add(self, event: str, **fields: Any) -> None:
        self._log.add(self._settings.device, self._stage.name, event, **fields)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
