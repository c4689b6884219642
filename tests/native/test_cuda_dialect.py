"""A fifth vendor needs only a dialect header and a short plugin."""

import os
import runpy
import shutil
from pathlib import Path

from emulated_gpus import assert_conforms, run

from moe_hal.native import build
from moe_hal.native.builder import INCLUDE_DIRECTORY
from moe_hal.native.cuda_dialect import SOURCES

EXAMPLE = Path(__file__).parents[2] / "examples/gpu_plugin/moe_hal_toy"


def test_a_toy_vendor_outside_the_tree_conforms(tmp_path, write_plugin):
    """Its warps have 32 lanes and `mma.sync`, so this also holds that layout, which nvcc's build uses, to the suite."""
    package = shutil.copytree(EXAMPLE, tmp_path / EXAMPLE.name)
    write_plugin("toy", "from moe_hal_toy import moe_hal_backend")
    dialect = runpy.run_path(package / "__init__.py")["DIALECT"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    library = build(dialect.emulator_recipe())
    assert_conforms(dialect, library, tmp_path, "32-lane warps, reverse", PYTHONPATH=path, MOE_HAL_SIMT="reverse")


def test_a_dialect_may_have_no_matrix_instruction(tmp_path):
    (tmp_path / "dialect.h").write_text("#pragma once\nnamespace moe::cuda_dialect { using MatrixInstruction = void; }")
    (source,) = (source for source in SOURCES if "matrix_units" in Path(source).name)
    flags = ("-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-DMOE_DIALECT_SIMT")
    assert run("c++", *flags, f"-I{tmp_path}", f"-I{INCLUDE_DIRECTORY}", source) == ""
