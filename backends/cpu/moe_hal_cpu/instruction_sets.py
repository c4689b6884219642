"""The instruction sets that the kernels are built for, and the choice among them."""

import os
import platform
from pathlib import Path

import torch

from moe_hal.backend import BackendUnavailableError

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")

# From the most portable to the fastest. The compiler's own macros then pick the header in csrc/simd.
FLAGS = {
    "portable": (),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": (*_AVX512, "-mavx512bf16", "-mavx512vbmi"),
}


def buildable() -> list[str]:
    """Those that some processor of this machine's architecture can run."""
    return list(FLAGS) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]


def runnable() -> list[str]:
    """Those that this processor can run. Torch's answer also honours its ATEN_CPU_CAPABILITY."""
    best = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    if best == "avx512" and {"avx512_bf16", "avx512vbmi"} <= _linux_cpu_flags():
        best = "avx512_bf16"
    names = list(FLAGS)
    return names[: names.index(best) + 1]


def chosen() -> str:
    names = runnable()
    name = os.environ.get("MOE_HAL_CPU_ISA") or names[-1]
    if name not in names:
        raise BackendUnavailableError(f"MOE_HAL_CPU_ISA is {name!r}, but this processor runs {names}; pick one of them")
    return name


def _linux_cpu_flags() -> set[str]:
    if platform.system() != "Linux":
        return set()
    with Path("/proc/cpuinfo").open() as lines:
        return next((set(line.split()) for line in lines if line.startswith("flags")), set())
