"""`moe-hal conform`: runs the conformance suite on one backend."""

import os
from pathlib import Path
from typing import Annotated

import typer

from moe_hal.cli.common import fail, reporting_errors
from moe_hal.conformance import Settings, Size


def conform(
    device: Annotated[str, typer.Option(help="The backend to test: its name, or name:index.")],
    emulate: Annotated[bool, typer.Option("--emulate", help="Run its kernels on the CPU, with no card.")] = False,
    size: Annotated[
        Size | None,
        typer.Option(help="The largest cases to run.", show_default="small if emulated, else standard"),
    ] = None,
    select: Annotated[str, typer.Option("--select", "-k", help="Run the cases that match, as pytest's -k does.")] = "",
    exit_first: Annotated[bool, typer.Option("--exit-first", "-x", help="Stop at the first failure.")] = False,
    complete: Annotated[
        bool, typer.Option("--complete", help="Fail if the reference stands in, or a float type is not served.")
    ] = False,
    report: Annotated[Path | None, typer.Option(help="Write the results here as JSON.", dir_okay=False)] = None,
) -> None:
    """Check a backend against the reference, and show which kernels are right, wrong or missing."""
    if emulate:
        os.environ["MOE_HAL_EMULATE"] = "1"
    try:
        from moe_hal.conformance.runner import run
    except ModuleNotFoundError as error:
        fail(f"the suite needs {error.name}; install it with: pip install 'moe-hal[conformance]'")

    with reporting_errors():
        results = run(Settings(device, emulate, size, select, exit_first, complete, report))
    raise typer.Exit(0 if results.passed else 1)
