"""The same kernels under other schedules, under sanitizers, and through NVIDIA's compiler."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moe_hal.native.builder import INCLUDE_DIRECTORY, build
from moe_hal_metax import card, emulator

PATHS = Path(__file__).with_name("test_metax_paths.py")
# These cases spend their time in torch's compiler, and bring the kernels nothing new.
KERNEL_CASES = "not test_torch"


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    finished = subprocess.run(
        command, cwd=PATHS.parent, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


def conform(variables, detail):
    options = ["--device", "metax", "--emulate", "--complete", "-k", KERNEL_CASES]
    assert f"metax ({detail})" in run(sys.executable, "-m", "moe_hal", "conform", *options, **variables)
    run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-s", PATHS, "-k", "not qwen3", **variables)


def test_narrow_warps_in_reverse():
    conform({"MOE_HAL_SIMT": "warp32,reverse"}, "32-lane warps, reverse")


def test_sanitizers_find_nothing(sanitized):
    build(emulator.recipe(["sanitize"]))  # Here, so that the compiler itself does not run under ASan.
    conform(sanitized | {"MOE_HAL_SIMT": "sanitize,reverse"}, "64-lane warps, sanitize, reverse")


def compile_each(recipe, folder, *flags):
    def compile_one(source):
        includes = (f"-I{recipe.directory}", f"-I{INCLUDE_DIRECTORY}")
        output = folder / f"{Path(source).stem}.o"
        return run(*recipe.compiler, *recipe.flags, *flags, *includes, "-c", recipe.directory / source, "-o", output)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(compile_one, recipe.sources))


def test_the_host_compiler_has_no_warnings(tmp_path):
    assert compile_each(emulator.recipe(), tmp_path, "-fsyntax-only", "-Wall", "-Wextra", "-Werror") == ""


def test_nvcc_compiles_for_sm_90_without_spills(tmp_path):
    if shutil.which("nvcc") is None:
        stop = pytest.fail if os.environ.get("MOE_HAL_REQUIRE_EMULATORS") == "1" else pytest.skip
        stop("nvcc is not on PATH")
    recipe = card.nvcc_recipe([(9, 0)])
    report = compile_each(recipe, tmp_path, "-Xptxas=-v,--warn-on-double-precision-use", "-Werror=all-warnings")

    memory = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(memory) == report.count("Compiling entry function") > 0
    assert set(memory) == {("0", "0", "0")}, report
    # Three blocks of any kernel fit the 64 KiB of a MetaX processor.
    assert 3 * max(map(int, re.findall(r"(\d+) bytes smem", report))) <= 64 << 10

    library = tmp_path / "library.so"
    run("nvcc", "-shared", *tmp_path.glob("*.o"), "-o", library, *recipe.link_flags)
    # With no card, the runtime's own error must reach Python.
    assert "the select_topk kernel failed" in run(sys.executable, "-c", CALL, library, CUDA_VISIBLE_DEVICES="")


CALL = """
import ctypes, sys, torch
from moe_hal.native import Launch, bind
try:
    bind(ctypes.CDLL(sys.argv[1]), lambda _: Launch()).select_topk(torch.ones(1, 2), torch.ones(1, 1).int())
except RuntimeError as error:
    print(error)
"""
