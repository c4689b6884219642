"""Finds Intel's SYCL compiler, and builds the kernels for cards or for emulation."""

import os
from dataclasses import replace
from pathlib import Path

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


def card_recipe() -> Recipe:
    """The same SPIR-V, with an option for the driver that compiles it."""
    common = recipe()
    return replace(common, name="xpu-cards", link_flags=(*common.link_flags, *_WIDE_OFFSETS))


def build_for_cards() -> Path:
    return build(card_recipe())


def build_for_emulation() -> Path:
    return build(recipe())
