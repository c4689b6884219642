"""Runs backends of the CUDA dialect on the SIMT emulator, in processes of their own."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from moe_hal.native import simt

# These cases spend their time in torch's compiler, and bring the kernels nothing new.
KERNEL_CASES = "not test_torch"

# `moe-hal conform`, but it notes each kernel that the cases launch. Those of the check at load do not count.
WATCHED_SUITE = """
import atexit, ctypes, pathlib, sys
import moe_hal, moe_hal.cli
name, library, log = (sys.argv.pop(1) for _ in range(3))
moe_hal.get_backend(name)
launched = set()
observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(launched.add)
ctypes.CDLL(library).moe_observe_launches(observer)
atexit.register(lambda: pathlib.Path(log).write_bytes(b"\\n".join(launched)))
moe_hal.cli.main()
"""


def run(*command, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    finished = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


@cache
def sanitized():
    """The variables with which a new process runs the emulator under ASan and UBSan."""
    compiler = simt.recipe("", Path(), ()).compiler
    # ASan looks for the C++ library's `throw` as it starts, which is before Python would load that library.
    preloads = [run(*compiler, f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    return {
        "LD_PRELOAD": " ".join(preloads),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "MOE_HAL_SIMT": "sanitize",
    }


def assert_conforms(dialect, library, folder, detail, **variables):
    """The small suite passes with no stand-ins, and launches every kernel of the matrix units."""
    log, report = folder / "launched", folder / "report.json"
    options = ["--device", dialect.name, "--emulate", "--complete", "-k", KERNEL_CASES, "--report", report]
    watched = [sys.executable, "-c", WATCHED_SUITE, dialect.name, library, log]
    run(*watched, "conform", *options, cwd=folder, MOE_HAL_EMULATE=1, **variables)
    assert json.loads(report.read_text())["backend"]["detail"] == f"{detail}, matrix units for bfloat16 and float16"

    on_matrix_units = [name for name in log.read_text().splitlines() if "MatrixUnits" in name]
    for half in ("Bfloat16", "Float16"):
        kernels = [name for name in on_matrix_units if re.search(rf"\b{half}\b", name)]
        assert sum("TiledGemm" in name for name in kernels) == len(dialect.formats), kernels
        assert sum("WeightGrad" in name for name in kernels) == 1, kernels
