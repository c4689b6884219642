"""The same kernels under sanitizers, in the opposite order, and through clang and NVIDIA's compiler."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from emulated_gpus import assert_conforms, run, sanitized

from moe_hal.native.builder import INCLUDE_DIRECTORY, build
from moe_hal_metax.dialect import DIALECT

PATHS = Path(__file__).with_name("test_metax_paths.py")
CLANG = Path(__file__).parents[3] / ".toolchains/xpu/bin/compiler/clang++"


def test_sanitizers_find_nothing(tmp_path):
    library = build(DIALECT.emulator_recipe(["sanitize"]))  # Here, so that the compiler itself does not run under ASan.
    variables = sanitized() | {"MOE_HAL_SIMT": "sanitize,reverse"}
    assert_conforms(DIALECT, library, tmp_path, "64-lane warps, sanitize, reverse", **variables)
    options = ["-q", "-p", "no:cacheprovider", "-s", "-k", "not qwen3"]
    run(sys.executable, "-m", "pytest", PATHS, *options, cwd=PATHS.parent, **variables)


def compile_each(recipe, folder, *flags):
    def compile_one(source):
        includes = (f"-I{recipe.directory}", f"-I{INCLUDE_DIRECTORY}")
        output = folder / f"{Path(source).stem}.o"
        return run(*recipe.compiler, *recipe.flags, *flags, *includes, "-c", recipe.directory / source, "-o", output)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(compile_one, recipe.sources))


def test_the_host_compiler_has_no_warnings(tmp_path):
    assert compile_each(DIALECT.emulator_recipe(), tmp_path, "-fsyntax-only", "-Wall", "-Wextra", "-Werror") == ""


def require(compiler):
    if shutil.which(compiler) is None:
        stop = pytest.fail if os.environ.get("MOE_HAL_REQUIRE_EMULATORS") == "1" else pytest.skip
        stop(f"{compiler} was not found")


def test_clang_accepts_what_only_mxcc_would_see(tmp_path):
    """No other build reaches the lines for MACA's runtime and builtins."""
    require(CLANG)
    flags = ("-x", "hip", "--offload-arch=gfx90a", "-nogpuinc", "-nogpulib", "-std=c++17", "-DMOE_DIALECT_MACA")
    recipe = DIALECT.recipe(compiler=(str(CLANG),), flags=(*flags, f"-I{PATHS.with_name('stand_in_sdk')}"), remedy="")
    checks = ("-fsyntax-only", "-Wall", "-Werror", "-Wno-unused-command-line-argument")
    assert compile_each(recipe, tmp_path, *checks) == ""


def test_nvcc_compiles_for_sm_90_with_mma_and_no_spills(tmp_path):
    require("nvcc")
    recipe = DIALECT.nvcc_recipe([(9, 0)])
    flags = ["-Xptxas=-v,--warn-on-double-precision-use", "-Werror=all-warnings", "--keep", f"--keep-dir={tmp_path}"]
    report = compile_each(recipe, tmp_path, *flags)

    memory = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(memory) == report.count("Compiling entry function") > 0
    assert set(memory) == {("0", "0", "0")}, report
    # Two blocks of any kernel fit the 64 KiB of a MetaX processor.
    assert 2 * max(map(int, re.findall(r"(\d+) bytes smem", report))) <= 64 << 10

    entries = [entry for path in tmp_path.glob("*.ptx") for entry in path.read_text().split(".entry ")[1:]]
    kernels = {entry.partition("(")[0]: entry for entry in entries}
    assert len(entries) == len(memory)
    on_matrix_units = [name for name in kernels if "MatrixUnits" in name]
    assert len(on_matrix_units) == 2 * (len(DIALECT.formats) + 1), "for each type: each format, and the gradient"
    for name, code in kernels.items():
        # A warp's 64 by 32 sums, over a step of 64, take 64 instructions.
        expected = ["bf16" if "8Bfloat16" in name else "f16"] * 64 * (name in on_matrix_units)
        assert re.findall(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(\w+)", code) == expected, name
    assert b"moe_hal: assertion failed" in (tmp_path / "exports.o").read_bytes()

    library = tmp_path / "library.so"
    run(
        "nvcc",
        "-shared",
        *(tmp_path / f"{Path(source).stem}.o" for source in recipe.sources),
        "-o",
        library,
        *recipe.link_flags,
    )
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
