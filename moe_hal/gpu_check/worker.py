"""A process that runs one stage's jobs, one at a time, as its supervisor names them."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from moe_hal.backend.selection import get_backend
from moe_hal.errors import BackendUnavailableError
from moe_hal.gpu_check.log import GOOD_OUTCOMES, Result
from moe_hal.gpu_check.settings import Settings
from moe_hal.ops.route import route

OUTPUT_FILE = "output.log"

# Gives its figures, and an outcome if that is not "passed". It fails by raising.
Job = Callable[[], Result]
# Lists these jobs to the supervisor, and runs those that it names until it ends the process.
Serve = Callable[[Mapping[str, Job]], None]


class Stage(NamedTuple):
    """Jobs of one kind.

    Attributes:
        part: What `--parts` calls it.
        offer: Runs in each worker, and gives its jobs to `Serve`.
        job_seconds: After this long, a job on a card is taken to hang.
        alone: Its jobs must have the card to themselves.
        resumable: Whether its results still stand once other stages have gone on.
    """

    name: str
    part: str
    offer: Callable[[Settings, Serve], None]
    job_seconds: float
    alone: bool = False
    resumable: bool = True


def work(stage: Stage, settings: Settings, supervisor: Connection, scratch: str, threads: int) -> None:
    _detach(settings, scratch)
    torch.set_num_threads(threads)
    try:
        stage.offer(settings, partial(_serve, settings.device, supervisor))
    except (BackendUnavailableError, ValueError) as error:
        supervisor.send(("error", str(error)))
    except Exception:
        supervisor.send(("error", traceback.format_exc()))


def _detach(settings: Settings, scratch: str) -> None:
    """A worker ends by being killed, with any compiler that it has started. So it must leave no file of its own."""
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    tempfile.tempdir = os.environ["TMPDIR"] = scratch
    os.environ["MOE_HAL_EMULATE"] = "1" if settings.emulate else "0"
    with (settings.folder / OUTPUT_FILE).open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # So the output says where a job hung.


def _die_with_supervisor() -> None:
    if (supervisor := multiprocessing.parent_process()) is not None:
        supervisor.join()
        os.killpg(0, signal.SIGKILL)


def _serve(device: str, supervisor: Connection, jobs: Mapping[str, Job]) -> None:
    supervisor.send(("jobs", (list(jobs), get_backend(device).kernels.detail)))
    while True:
        job, started = jobs[supervisor.recv()], time.monotonic()
        try:
            result = {"outcome": "passed"} | job()
            if get_backend(device).device.type != "cpu":
                torch.accelerator.empty_cache()  # Or each worker would keep what its largest job took of the card.
        except Exception as error:
            traceback.print_exc()
            result = {"outcome": "failed", "message": f"{type(error).__name__}: {error}"}
        if result["outcome"] not in GOOD_OUTCOMES and not _still_works(device):
            result["outcome"] = "faulted"
        supervisor.send(("result", result | {"seconds": round(time.monotonic() - started, 3)}))


def _still_works(device: str) -> bool:
    """After a stray access or an assertion, every later call in the process fails, and would blame a sound kernel."""
    try:
        logits = torch.arange(8.0, device=get_backend(device).device)[None]
        return route(logits, 2, device=device).ids.tolist() == [[7, 6]]
    except Exception:
        return False
