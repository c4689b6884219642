"""The JSON report of a run."""

import dataclasses
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from moe_hal.backend.contract import CONTRACT_VERSION
from moe_hal.backend.discovery import DISTRIBUTION
from moe_hal.backend.selection import Backend
from moe_hal.conformance.results import Case, Results


def write_report(results: Results, path: Path) -> None:
    settings = results.settings
    report = {
        "passed": results.passed,
        "objections": results.objections(),
        "versions": {
            "moe_hal": metadata.version(DISTRIBUTION),
            "contract": CONTRACT_VERSION,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "platform": platform.platform(),
        },
        "device": settings.device,
        "backend": None if results.backend is None else _backend(results.backend),
        "size": settings.size,
        "select": settings.select,
        "counts": results.counts(),
        "kernels": {
            row: {dtype: {"status": cell.status, **dataclasses.asdict(cell)} for dtype, cell in cells.items()}
            for row, cells in results.table().items()
        },
        "cases": [_case(case, results) for case in results.cases],
    }
    path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def _backend(backend: Backend) -> dict[str, Any]:
    name_of = getattr(getattr(torch, backend.device.type, None), "get_device_name", lambda _: platform.machine())
    return {
        "name": backend.name,
        "detail": backend.kernels.detail,
        "ran_on": "emulated" if backend.emulated else "hardware",
        "torch_device": str(backend.device),
        "device_name": name_of(backend.device),
        "own_kernels": backend.kernels.own,
        "batch_invariant": backend.kernels.batch_invariant,
        "quantizes_activations": backend.kernels.quantizes_activations,
    }


def _case(case: Case, results: Results) -> dict[str, Any]:
    entry = {"name": case.name, "topic": case.topic, "outcome": case.outcome, "seconds": round(case.seconds, 3)}
    if case.failure is not None:
        return entry | {"message": case.failure, "repeat": results.settings.command_for(case.name)}
    return entry if case.skipped is None else entry | {"message": case.skipped}
