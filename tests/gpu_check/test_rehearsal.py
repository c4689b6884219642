"""The whole check, in emulation, on a card that faults, crashes, hangs and gives wrong results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moe_hal.cli import app
from moe_hal.gpu_check.log import Log

ROOT = Path(__file__).parents[2]
OPTIONS = ["--emulate", "--preset", "32,32,4,2", "--formats", "", "--no-peer", "--workers", "1"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def check(write_plugin, tmp_path, folder, monkeypatch):
    """Runs the command here. Its workers find the faulty card."""
    for name in ("faulty", "without_matrix_units"):
        write_plugin(name, Path(__file__).with_name("faulty_card.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    command = ["gpu-check", *OPTIONS, "--out", str(folder), "--device"]
    return lambda *more, device="faulty": CliRunner().invoke(app, [*command, device, *more])


def outcomes(folder, stage, device="faulty"):
    return {job: result["outcome"] for job, result in Log(folder).stages[device, stage].results.items()}


def test_a_fault_costs_only_its_own_job(check, folder):
    run = check("--tokens", "1,3,4", "--parts", "bench")
    assert run.exit_code == 1, run.output
    sound = ["T=1 dense", "T=4 dense", "T=1 dense MoE", "T=4 dense backward"]
    assert outcomes(folder, "checks") == dict.fromkeys(sound, "passed") | {"T=3 dense": "faulted"}
    assert outcomes(folder, "timings") == {f"{cell}: eager": "passed" for cell in sound}
    tilings = outcomes(folder, "tiling checks")
    assert [tilings[f"T=1 dense: {name}"] for name in ("crashing", "wrong", "sound")] == ["crashed", "failed", "passed"]
    assert set(outcomes(folder, "tiling timings")) == {job for job, outcome in tilings.items() if outcome == "passed"}
    summary = (folder / "summary.txt").read_text()
    assert summary in run.output
    for words in ("T=3 dense faulted: RuntimeError: an illegal memory access", "differ in the output", "EMULATED"):
        assert words in summary


def test_a_hang_is_cut_short_and_shows_where_it_was(check, folder):
    run = check("--tokens", "5,6", "--parts", "smoke", "--job-seconds", "0.5")
    assert run.exit_code == 1, run.output
    assert outcomes(folder, "smoke") == {"T=5 dense MoE": "timed out", "T=6 dense": "timed out"}
    assert "most recent call first" in (folder / "output.log").read_text()


def test_a_run_that_was_killed_is_taken_up_where_it_stopped(check, folder):
    options = "--parts", "suite", "-k", "test_select_topk_strides"
    assert "UNFINISHED" in check(*options, "--seconds", "0").output
    Log(folder).add("faulty", "cases", "result", job="hostile/done before", outcome="passed")
    assert check(*options, "--resume", "--workers", "2").exit_code == 0

    records = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    ran = [record["job"] for record in records if record["event"] == "result" and record["stage"] == "cases"]
    assert ran[0] == "hostile/done before"
    assert sorted(ran[1:]) == sorted(Log(folder).stages["faulty", "cases"].jobs)
    report = json.loads((folder / "conformance-faulty.json").read_text())
    assert report["passed"]
    assert report["counts"]["passed"] == len(ran)
    assert report["kernels"]["select_topk"]["float32"]["status"] == "pass"


def test_a_backend_that_turns_its_matrix_units_off_does_not_pass(check):
    run = check("--tokens", "1", "--parts", "smoke", device="without_matrix_units")
    assert run.exit_code == 1
    assert "2 passed, 1 failed\n  loading failed: the matrix units failed their check" in run.output


def test_a_backend_that_cannot_load_is_tried_once(check, folder):
    run = check(device="absent")
    assert run.exit_code == 1
    assert run.output.count("a worker could not start") == 1
    assert "absent" in Log(folder).stages["absent", "smoke"].error


def test_the_script_needs_no_install_and_no_platformdirs(tmp_path, folder):
    """On the real CUDA backend, with a Python that is outside the virtual environment."""
    pytest.importorskip("triton")
    (packages := tmp_path / "packages").mkdir()
    for entry in Path(pytest.__file__).parents[1].iterdir():
        if not any(name in entry.name for name in ("moe_hal", "platformdirs", "setuptools", "pip-")):
            (packages / entry.name).symlink_to(entry)
    (python := tmp_path / "python").symlink_to(Path(sys.executable).resolve())
    command = [python, ROOT / "gpu_check.py", *OPTIONS, "--device=cuda", "--parts=smoke", "--tokens=1", "--out", folder]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(packages)}, check=True)
    assert outcomes(folder, "smoke", "cuda") == {"T=1 dense MoE": "passed", "T=1 dense": "passed"}
