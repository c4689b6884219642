"""Runs the conformance suite on every built-in backend, each in a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from emulated_gpus import WATCHED_SUITE

from moe_hal.backend.discovery import plugins
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, dtype_name
from moe_hal.weights.formats import FORMATS

BUILT_IN = [plugin for plugin in plugins() if plugin.built_in]
WATCHED_CUDA_SUITE = Path(__file__).parents[1] / "backends/cuda/watched_suite.py"


@pytest.mark.parametrize("plugin", BUILT_IN, ids=lambda plugin: plugin.name)
def test_backend_conforms(plugin, tmp_path, monkeypatch):
    """A backend with an emulator runs emulated, on the small cases."""
    assert plugin.spec is not None, plugin.fault
    emulator = plugin.spec.emulator
    if emulator is not None and (reason := emulator.probe()) and os.environ.get("MOE_HAL_REQUIRE_EMULATORS") != "1":
        pytest.skip(f"{plugin.name} cannot be emulated here: {reason}")
    path = tmp_path / "report.json"
    program, log = [WATCHED_CUDA_SUITE] if plugin.name == "cuda" else ["-m", "moe_hal"], tmp_path / "launched"
    if plugin.name == "xpu":
        monkeypatch.setenv("MOE_HAL_EMULATE", "1")
        program = ["-c", WATCHED_SUITE, "xpu", emulator.build(), log]
    command = [sys.executable, *program, "conform", "--device", plugin.name, "--complete", "--report", path]
    if emulator is not None:
        command.append("--emulate")
    elif plugin.name == "reference":
        # It is its own oracle, so the slowest cases would say next to nothing about it.
        command += ["--size", "small", "-k", "not inductor and not traced"]
    finished = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert finished.returncode == 0, finished.stdout

    report = json.loads(path.read_text())
    assert report["backend"]["ran_on"] == ("hardware" if emulator is None else "emulated")
    assert report["counts"]["failed"] == report["counts"]["stand-in"] == 0
    for row in ("grouped_gemm", *(f"grouped_gemm {format}" for format in FORMATS[1:]), "grouped_weight_grad"):
        assert [report["kernels"][row][dtype_name(dtype)]["status"] for dtype in FLOAT_DTYPES] == ["pass"] * 3
    if plugin.name == "xpu":
        assert_ran_on_xmx(log.read_text())


def assert_ran_on_xmx(launched):
    """Each format, forward and backward, and the weight gradient."""
    kernels = re.findall(r"XmxGemm<.*", launched)
    weights = {re.search(r"\w+Columns<.*?>", name)[0] for name in kernels if "RowSchedule" in name}
    assert len(weights) == 2 * len(FORMATS), weights
    assert any("MatrixSchedule" in name for name in kernels), kernels
