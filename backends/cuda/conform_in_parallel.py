"""Runs the conformance suite on the CUDA backend, from several processes, and writes one report.

The suite's time goes on compiling, since nearly every case has a layout of its own. So every core runs the suite,
and a case belongs to the process that claims it first.
"""

import argparse
import io
import math
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_hal import get_backend
from moe_hal.conformance import Settings, Size, runner
from moe_hal.conformance.display import Display
from moe_hal.conformance.report import write_report
from moe_hal.conformance.results import Case, Results
from moe_hal.conformance.session import Session
from moe_hal.errors import BackendUnavailableError

MOST_PROCESSES = 16


def run_share(settings: Settings, claims: Path, deadline: float) -> tuple[list[Case], list[str]]:
    """The cases that this process has claimed and run, and the faults of its run."""
    late = []

    class Sharing(Session):
        def pytest_runtestloop(self, session: pytest.Session) -> bool:
            # Generated cases are the longest by far, so they must not be left until last.
            for number, item in enumerate(sorted(session.items, key=lambda item: item.path.stem != "test_generated")):
                try:
                    (claims / str(number)).touch(exist_ok=False)
                except FileExistsError:
                    continue
                if time.time() > deadline:
                    late.append("time ran out before every case had run")
                    break
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            return True

    torch.set_num_threads(1)
    with mock.patch.object(runner, "Session", Sharing), redirect_stdout(io.StringIO()):
        results = runner.run(settings)
    return results.cases, results.errors + late


def conform(select: str, seconds: float, report: Path) -> bool:
    backend = get_backend("cuda")
    size = Size.SMALL if backend.emulated else Size.STANDARD
    results = Results(Settings("cuda", backend.emulated, size, select, complete=True), backend)
    display = Display()
    display.heading(results)
    processes, deadline = min(len(os.sched_getaffinity(0)), MOST_PROCESSES), time.time() + seconds
    with (
        tempfile.TemporaryDirectory() as claims,
        ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool,
    ):
        for share in [pool.submit(run_share, results.settings, Path(claims), deadline) for _ in range(processes)]:
            cases, errors = share.result()
            results.cases += cases
            results.errors += [error for error in errors if error not in results.errors]
    display.summary(results)
    write_report(results, report)
    return results.passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", "--select", default="", help="run the cases that match, as pytest's -k does")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long, and fail")
    parser.add_argument("report", type=Path, help="where to write the results as JSON")
    options = parser.parse_args()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    try:
        sys.exit(0 if conform(options.select, options.seconds, options.report) else 1)
    except BackendUnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
