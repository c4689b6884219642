"""A fifth vendor needs only a dialect header and a short plugin."""

import os
import runpy
import shutil
from pathlib import Path

from emulated_gpus import assert_conforms

from moe_hal.native import build

EXAMPLE = Path(__file__).parents[2] / "examples/gpu_plugin/moe_hal_toy"


def test_a_toy_vendor_outside_the_tree_conforms(tmp_path, write_plugin):
    """Its warps have 32 lanes and `mma.sync`, so this also holds that layout, which nvcc's build uses, to the suite."""
    package = shutil.copytree(EXAMPLE, tmp_path / EXAMPLE.name)
    write_plugin("toy", "from moe_hal_toy import moe_hal_backend")
    dialect = runpy.run_path(package / "__init__.py")["DIALECT"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    library = build(dialect.emulator_recipe())
    assert_conforms(dialect, library, tmp_path, "32-lane warps, reverse", PYTHONPATH=path, MOE_HAL_SIMT="reverse")
