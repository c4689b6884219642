"""Turns reports into a Markdown table: `python -m moe_hal.conformance.support_table REPORT...`."""

import json
from pathlib import Path
from typing import Any

import typer


def support_table(reports: list[dict[str, Any]]) -> str:
    """A column for each report, and a row for each kernel and weight format."""
    for report in reports:
        if report["backend"] is None or report["select"]:
            raise ValueError(f"the report on {report['device']!r} does not cover the whole suite; run it again")
    kernels = dict.fromkeys(kernel for report in reports for kernel in report["kernels"])
    rows = [
        ["", *(f"`{report['backend']['name']}`" for report in reports)],
        ["---"] * (len(reports) + 1),
        ["Ran on", *(report["backend"]["ran_on"] for report in reports)],
        ["Cases", *(f"{report['counts']['passed']} passed, {report['size']}" for report in reports)],
        ["Verdict", *("pass" if report["passed"] else "fail" for report in reports)],
        *([f"`{kernel}`", *(_summary(report["kernels"].get(kernel, {})) for report in reports)] for kernel in kernels),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _summary(cells: dict[str, dict[str, Any]]) -> str:
    dtypes_by_status: dict[str, list[str]] = {}
    for dtype, cell in sorted(cells.items()):
        dtypes_by_status.setdefault(cell["status"], []).append(dtype)
    return "; ".join(f"{status}: {', '.join(dtypes)}" for status, dtypes in dtypes_by_status.items()) or "untested"


def _main(reports: list[Path]) -> None:
    """Print the support table for reports from `moe-hal conform --report`."""
    try:
        typer.echo(support_table([json.loads(path.read_text(encoding="utf-8")) for path in reports]))
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from error


if __name__ == "__main__":
    typer.run(_main)
