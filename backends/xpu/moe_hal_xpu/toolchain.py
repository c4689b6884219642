"""Finds Intel's SYCL compiler, and builds the one library that serves both cards and emulation."""

import os
from pathlib import Path

from moe_hal.native import Recipe, build

REMEDY = "install Intel's oneAPI DPC++ compiler (set MOE_HAL_ICPX if `icpx` is not on PATH), or run `make toolchains`"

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


def compiler() -> str:
    return os.environ.get("MOE_HAL_ICPX") or (str(_IN_CHECKOUT) if _IN_CHECKOUT.exists() else "icpx")


def recipe() -> Recipe:
    """The library names no folder of the compiler's, so it binds to whichever SYCL runtime the process has loaded."""
    return Recipe(
        name="xpu",
        directory=_PACKAGE / "csrc",
        compiler=(compiler(),),
        flags=(*_SYCL_FLAGS, *_FLAGS),
        link_flags=(*_SYCL_FLAGS, "-no-intel-lib"),
        remedy=REMEDY,
    )


def build_library() -> Path:
    return build(recipe())
