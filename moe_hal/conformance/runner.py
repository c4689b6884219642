"""Runs the cases under pytest, untouched by the user's pytest configuration and leaving no files behind."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from moe_hal.backend.selection import Backend, get_backend
from moe_hal.conformance.display import Display
from moe_hal.conformance.report import write_report
from moe_hal.conformance.results import Results
from moe_hal.conformance.session import Session
from moe_hal.conformance.settings import Settings, Size
from moe_hal.errors import BackendUnavailableError

HERE = Path(__file__).parent


def run(settings: Settings, session_type: type[Session] = Session) -> Results:
    """Runs the suite, prints what it finds, and writes the report if one is asked for."""
    if settings.report is not None:
        # A kernel may crash the process, which must not leave an earlier pass in this file.
        write_report(Results(settings, None, errors=["the run did not finish"]), settings.report)
    display = Display()
    try:
        backend = _backend(settings)
    except (ValueError, BackendUnavailableError) as error:
        results = Results(settings, None, errors=[str(error)])
    else:
        size = settings.size or (Size.SMALL if backend.emulated else Size.STANDARD)
        results = Results(dataclasses.replace(settings, size=size, emulate=backend.emulated), backend)
        display.heading(results)
        _run_pytest(results, display, session_type)
    display.summary(results)
    if settings.report is not None:
        write_report(results, settings.report)
    return results


def _backend(settings: Settings) -> Backend:
    backend = get_backend(settings.device)
    if settings.emulate and not backend.emulated:
        raise ValueError(f"backend {backend.name!r} has no emulator; leave out --emulate")
    return backend


def _run_pytest(results: Results, display: Display, session_type: type[Session]) -> None:
    arguments = [str(HERE / "cases"), "-c", str(HERE / "pytest.ini"), "--rootdir", str(HERE), "--noconftest"]
    arguments += [f"-k={results.settings.select}", *(["-x"] if results.settings.exit_first else [])]
    with _clean_environment(), display.progress:
        status = pytest.main(arguments, plugins=[session_type(results, display)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        results.errors.append(f"the run did not finish: {pytest.ExitCode(status).name.lower().replace('_', ' ')}")


@contextmanager
def _clean_environment() -> Iterator[None]:
    variables = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sys, "dont_write_bytecode", True),
        tempfile.TemporaryDirectory() as scratch,
    ):
        set_hypothesis_home_dir(scratch)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
