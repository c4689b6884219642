"""The instruction sets that the kernels are built for, and the choice among them."""

import os
import platform
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from moe_hal.backend import BackendUnavailableError


class InstructionSet(NamedTuple):
    """One build of the kernels.

    Attributes:
        architecture: None if it is for any.
        flags: For the compiler, whose own macros then pick the code in csrc/simd.
        features: What the processor must have. Capitals are torch's capabilities, and the rest are Linux's names.
    """

    architecture: str | None
    flags: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")

# Each architecture's go from the most portable to the fastest.
SETS = {
    "portable": InstructionSet(None),
    "avx2": InstructionSet("x86_64", _AVX2, ("AVX2",)),
    "avx2_vnni": InstructionSet("x86_64", (*_AVX2, "-mavxvnni"), ("AVX2", "avx_vnni")),
    "avx512": InstructionSet("x86_64", _AVX512, ("AVX512",)),
    "avx512_vnni": InstructionSet("x86_64", (*_AVX512, "-mavx512vnni"), ("AVX512", "avx512_vnni")),
    "avx512_bf16": InstructionSet(
        "x86_64",
        (*_AVX512, "-mavx512vnni", "-mavx512bf16", "-mavx512vbmi"),
        ("AVX512", "avx512_vnni", "avx512_bf16", "avx512vbmi"),
    ),
    "neon_dot": InstructionSet("aarch64", ("-march=armv8.2-a+dotprod",), ("asimddp",)),
    "neon_i8mm": InstructionSet("aarch64", ("-march=armv8.2-a+dotprod+i8mm+bf16",), ("asimddp", "i8mm", "bf16")),
}

_MACOS_NAMES = {
    "hw.optional.arm.FEAT_DotProd": "asimddp",
    "hw.optional.arm.FEAT_I8MM": "i8mm",
    "hw.optional.arm.FEAT_BF16": "bf16",
}


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def buildable() -> list[str]:
    """Those that some processor of this machine's architecture can run."""
    return [name for name, each in SETS.items() if each.architecture in (None, architecture())]


def runnable() -> list[str]:
    """Those that this processor can run, within what ATEN_CPU_CAPABILITY allows."""
    # On Arm, torch's capability is DEFAULT whether or not this asked for it.
    if os.environ.get("ATEN_CPU_CAPABILITY") == "default":
        return ["portable"]
    capabilities = {"AVX2": {"AVX2"}, "AVX512": {"AVX2", "AVX512"}}.get(torch.backends.cpu.get_cpu_capability(), set())
    features = capabilities | processor_features()
    return [name for name in buildable() if features.issuperset(SETS[name].features)]


def chosen() -> str:
    names = runnable()
    name = os.environ.get("MOE_HAL_CPU_ISA") or names[-1]
    if name not in names:
        raise BackendUnavailableError(f"MOE_HAL_CPU_ISA is {name!r}, but this processor runs {names}; pick one of them")
    return name


def processor_features() -> set[str]:
    """By Linux's names."""
    return _macos_features() if platform.system() == "Darwin" else _linux_features()


def _linux_features() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set())
    except OSError:
        return set()


def _macos_features() -> set[str]:
    listing = subprocess.run(["/usr/sbin/sysctl", "hw.optional"], capture_output=True, text=True, check=False).stdout
    return {feature for name, feature in _MACOS_NAMES.items() if f"{name}: 1" in listing.splitlines()}
