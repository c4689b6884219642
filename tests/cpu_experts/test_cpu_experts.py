"""Experts beside an accelerator. The second device cannot be unregistered, so its cases have a process of their own."""

import subprocess
import sys
from pathlib import Path


def test_on_a_second_device():
    cases = sorted(Path(__file__).parent.glob("cases_*.py"))
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", *cases], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
