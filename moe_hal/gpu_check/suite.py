"""The stages of the conformance suite: a job for each case, and then the report that `moe-hal conform` would write."""

from functools import partial

import pytest

from moe_hal import conformance
from moe_hal.backend.selection import get_backend
from moe_hal.conformance import Size, runner
from moe_hal.conformance.kit.calls import KernelCall
from moe_hal.conformance.report import write_report
from moe_hal.conformance.results import Case, Results
from moe_hal.conformance.session import Session
from moe_hal.gpu_check.log import Log, Result
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.worker import Serve, Stage


def _suite_settings(settings: Settings) -> conformance.Settings:
    emulated = get_backend(settings.device).emulated
    size = settings.size or (Size.SMALL if emulated else Size.STANDARD)
    return conformance.Settings(settings.device, emulated, size, settings.select, complete=True)


def _offer_cases(settings: Settings, serve: Serve) -> None:
    class Serving(Session):
        def pytest_runtestloop(self, session: pytest.Session) -> bool:
            # A generated case compiles dozens of kernels, and would keep a hundred plain ones waiting.
            items = sorted(session.items, key=lambda item: item.path.stem == "test_generated")
            if items and not self._results.errors:
                serve({_job_name(item): partial(self._run, item) for item in items})
            return True

        def _run(self, item: pytest.Item) -> Result:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            case = self._results.cases.pop()
            return {"outcome": case.outcome, "message": case.failure or case.skipped, "calls": sorted(case.calls)}

    raise ValueError("; ".join(runner.run(_suite_settings(settings), Serving).objections()))


def _job_name(item: pytest.Item) -> str:
    return f"{item.path.stem.removeprefix('test_')}/{item.name}"


def _offer_report(settings: Settings, serve: Serve) -> None:
    serve({"write": partial(_write_report, settings)})


def _write_report(settings: Settings) -> Result:
    found = Log(settings.folder).stages[settings.device, CASES.name]
    cases = [_case(job, result) for job, result in found.results.items()]
    errors = [] if found.finished else ["not every case has run"]
    results = Results(_suite_settings(settings), get_backend(settings.device), cases, errors)
    write_report(results, settings.folder / f"conformance-{settings.device.replace(':', '-')}.json")
    return {} if results.passed else {"outcome": "failed", "message": "; ".join(results.objections())}


def _case(job: str, result: Result) -> Case:
    topic, name = job.split("/", 1)
    case = Case(name, topic, {KernelCall(*call) for call in result.get("calls", ())}, seconds=result.get("seconds", 0))
    if result["outcome"] == "skipped":
        case.skipped = result["message"]
    elif result["outcome"] not in ("passed", "stand-in"):
        case.failure = f"{result['outcome']}: {result['message']}"
    return case


CASES = Stage("cases", "suite", _offer_cases, job_seconds=400)
REPORT = Stage("report", "suite", _offer_report, job_seconds=60, resumable=False)
