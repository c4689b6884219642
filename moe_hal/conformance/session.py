"""The pytest plugin: it chooses the cases, gives each one the backend, and records how each ends."""

import traceback
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from moe_hal.conformance.display import Display
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, dtype_name
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.results import Case, Results
from moe_hal.conformance.settings import Size

_CASES = Path(__file__).parent / "cases"


class Session:
    """A case takes the `subject` fixture, and a `dtype` argument if it is to run in every float type."""

    def __init__(self, results: Results, display: Display) -> None:
        self._results, self._display = results, display
        self._case = Case("", "")

    @pytest.fixture
    def subject(self, request: pytest.FixtureRequest) -> Iterator[Subject]:
        assert self._results.backend is not None
        subject = Subject(self._results.settings.device, self._results.backend, self._case.calls.add)
        subject.require(_parameters(request.node).get("dtype"))
        # Seeded by name, so that a case has the same inputs when it runs alone.
        torch.manual_seed(zlib.crc32(self._case.name.encode()))
        with subject.watched():
            yield subject

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "dtype" in metafunc.fixturenames:
            metafunc.parametrize("dtype", FLOAT_DTYPES, ids=dtype_name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        size = self._results.settings.size or Size.STANDARD
        items[:] = [item for item in items if size.includes(_size(item))]
        if size is Size.SMALL:
            items[:] = _one_dtype_each(items)
        # One kernel at a time comes first, so that the first failure is the plainest.
        items.sort(key=lambda item: item.path.stem != "test_kernels")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._results.errors.append(f"{report.nodeid} could not be loaded:\n{report.longrepr}")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._display.expect(len(session.items))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._results.errors.append(str(excrepr))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._case = Case(item.name, item.path.stem.removeprefix("test_"))
        self._display.begin(self._case)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._case.seconds += call.duration
        if call.excinfo is not None and isinstance(call.excinfo.value, pytest.skip.Exception):
            self._case.skipped = str(call.excinfo.value)
        elif call.excinfo is not None:
            self._case.failure = self._case.failure or _explain(call.excinfo.value)
        if call.when == "teardown":
            self._results.cases.append(self._case)


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _size(item: pytest.Item) -> Size:
    return next((size for size in reversed(Size) if item.get_closest_marker(size.value)), Size.SMALL)


def _one_dtype_each(items: list[pytest.Item]) -> list[pytest.Item]:
    """Thins each test that has several variants to one float type a variant, taking the types in turn."""
    variants: dict[str, list[pytest.Item]] = defaultdict(list)
    for item in items:
        variants[f"{item.path.name} {item.name.partition('[')[0]}"].append(item)
    kept = []
    for group in variants.values():
        by_dtype = [[item for item in group if _parameters(item).get("dtype") == dtype] for dtype in FLOAT_DTYPES]
        if len(by_dtype[0]) < len(FLOAT_DTYPES) or group[0].get_closest_marker("every_dtype"):
            kept += group
        else:
            kept += [by_dtype[index % len(FLOAT_DTYPES)][index] for index in range(len(by_dtype[0]))]
    return kept


def _explain(error: BaseException) -> str:
    """A failed check's message and line, or the traceback of anything else from the case downwards."""
    frames = traceback.extract_tb(error.__traceback__)
    in_cases = [index for index, frame in enumerate(frames) if Path(frame.filename).parent == _CASES]
    frames_shown = frames[in_cases[-1] :] if in_cases else frames[:]
    if not isinstance(error, (AssertionError, pytest.fail.Exception)):
        return "".join([*traceback.format_list(frames_shown), *traceback.format_exception_only(error)]).rstrip()
    where = [f"at {frame.filename}:{frame.lineno}" for frame in frames_shown[:1]]
    return "\n".join([str(error), *getattr(error, "__notes__", []), *where])
