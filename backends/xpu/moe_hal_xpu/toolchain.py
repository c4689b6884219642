"""Finds Intel's SYCL compiler, and builds the kernels for cards or for emulation."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from moe_hal.native import Recipe, build

REMEDY = "install Intel's oneAPI DPC++ compiler (set MOE_HAL_ICPX if `icpx` is not on PATH), or run `make toolchains`"

# What the kernels implement.
FORMATS = ("dense", "fp8", "int4", "mxfp4", "int8", "nvfp4")
ACTIVATIONS = (
    *("silu", "gelu", "gelu_tanh", "gpt_oss", "gpt_oss_alpha_beta"),
    *("relu", "relu2", "gelu_ungated", "silu_ungated"),
)

_PACKAGE = Path(__file__).resolve().parent
_IN_CHECKOUT = _PACKAGE.parent.parent.parent / ".toolchains/xpu/bin/icpx"

_SYCL_FLAGS = (
    "-fsycl",
    # The driver then compiles only the kernels that are used, and a device with no XMX units never meets theirs.
    "-fsycl-device-code-split=per_kernel",
    "-O2",
    # The default reorders sums and assumes that there is no NaN.
    "-fp-model=precise",
)
_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Werror=sycl-aspect-mismatch")
# Without it, a GPU's driver may compile an offset into 32 bits, and one layer's experts can exceed 4 GiB. The CPU
# device refuses to compile with it.
_WIDE_OFFSETS = ("-Xs", "-ze-opt-greater-than-4GB-buffer-required")
# icpx leaves these extensions off unless asked.
_XMX_INSTRUCTIONS = (
    "-Xspirv-translator",
    "-spirv-ext=+SPV_INTEL_2d_block_io,+SPV_INTEL_split_barrier,+SPV_INTEL_subgroup_matrix_multiply_accumulate",
)


def compiler() -> str:
    """`MOE_HAL_ICPX`, or else the checkout's compiler, unless only the one on PATH suits torch's SYCL runtime."""
    if named := os.environ.get("MOE_HAL_ICPX"):
        return named
    found = [name for name in (str(_IN_CHECKOUT), "icpx") if shutil.which(name)]
    if torch.version.xpu is not None and len(found) > 1:
        found.sort(key=lambda name: not suits_torch(_version_of(str(shutil.which(name))), int(str(torch.version.xpu))))
    return found[0] if found else "icpx"


def suits_torch(compiler: int, torchs: int) -> bool:
    """Versions are written as 20250302. A runtime serves the compilers of its year, up to its own release."""
    return compiler // 10_000 == torchs // 10_000 and compiler // 100 <= torchs // 100


@cache
def _version_of(path: str) -> int:
    """0 if the compiler does not say."""
    said = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace", check=False).stdout
    found = re.search(r"Compiler (\d{4})\.(\d+)\.(\d+)", said)
    return int(found[1]) * 10_000 + int(found[2]) * 100 + int(found[3]) if found else 0


def _common_recipe() -> Recipe:
    """The library names no folder of the compiler's, so it binds to whichever SYCL runtime the process has loaded."""
    return Recipe(
        name="xpu",
        directory=_PACKAGE / "csrc",
        compiler=(compiler(),),
        flags=(*_SYCL_FLAGS, *_FLAGS),
        link_flags=(*_SYCL_FLAGS, "-no-intel-lib"),
        remedy=REMEDY,
    )


def recipe() -> Recipe:
    """For the CPU device, which has none of the XMX kernel's instructions."""
    common = _common_recipe()
    return replace(common, flags=(*common.flags, "-DMOE_XMX_MODELLED"))


def card_recipe() -> Recipe:
    common = _common_recipe()
    return replace(common, name="xpu-cards", link_flags=(*common.link_flags, *_WIDE_OFFSETS, *_XMX_INSTRUCTIONS))


def build_for_cards() -> Path:
    return build(card_recipe())


def build_for_emulation() -> Path:
    return build(recipe())
