"""Builds of the kernels that this machine can run, natively or emulated, and the commands that host them."""

import dataclasses
import os
import shutil
import subprocess
import zlib
from functools import cache
from pathlib import Path
from unittest import mock

from moe_hal.native import build
from moe_hal_cpu import instruction_sets, library

HERE = Path(__file__).parent
SIMDE = HERE.parents[3] / ".toolchains/simde/include"
INTRINSICS = HERE / "avx512_on_avx2.h"
CROSS_COMPILER, QEMU, ARM_LIBRARIES = "aarch64-linux-gnu-g++", "qemu-aarch64-static", "/usr/aarch64-linux-gnu"

STRICT = ("-Wall", "-Wextra", "-Werror")
# Without inlining, a build takes a quarter of the time.
UNOPTIMISED = ("-O0", "-DMOE_INLINE=inline")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# These are built just as for users. With the native set, the first two have nearly all of x86's code, and under
# qemu, optimising saves the time that it takes.
OPTIMISED = ("portable", "avx512_bf16", "neon", "neon_dot", "neon_i8mm")

# Arm's builds, each with its set and the processor that qemu models. No model has i8mm but `max`.
UNDER_QEMU = {
    "neon": ("portable", "cortex-a53"),
    "neon_dot": ("neon_dot", "neoverse-n1"),
    "neon_i8mm": ("neon_i8mm", "max,sve=off,pauth=off"),
}
NAMES = ("sanitized", *instruction_sets.SETS, "neon")


def recipe(name, *flags, **changes):
    """The product's, with warnings as errors."""
    usual = library.recipe(UNDER_QEMU[name][0] if name in UNDER_QEMU else name)
    flags = (*usual.flags, *STRICT, *(() if name in OPTIMISED else UNOPTIMISED), *flags)
    if name in OPTIMISED and "-mavx512f" in flags:
        changes["precompiled"] = ""  # GCC would forget the pragmas that silence its false alarms in its own intrinsics.
    return dataclasses.replace(usual, flags=flags, **changes)


def why_not(name):
    """Why this build cannot run here, or None."""
    if name == "sanitized" or name in instruction_sets.runnable():
        return None
    if name in UNDER_QEMU:
        missing = [tool for tool in (CROSS_COMPILER, QEMU) if shutil.which(tool) is None]
        return f"{missing[0]} is missing; install g++-aarch64-linux-gnu and qemu-user-static" if missing else None
    if "avx2" not in instruction_sets.runnable():
        return "its emulation needs AVX2"
    return None if SIMDE.exists() else "SIMDe is missing; run `make toolchains`"


def host_command(name, folder):
    """Builds the kernels, and gives the command that runs them. `folder` takes what is not worth caching."""
    if name == "sanitized":
        kernels = build(recipe(instruction_sets.chosen(), *UNOPTIMISED, *SANITIZERS, link_flags=SANITIZERS))
        return ["env", "ASAN_OPTIONS=detect_leaks=0", host_program(folder, "c++", *SANITIZERS), kernels]
    if name in instruction_sets.runnable():
        return [host_program(folder, "c++"), build(recipe(name))]
    if name in UNDER_QEMU:
        kernels = build(dataclasses.replace(recipe(name), name=f"cpu-{name}-qemu", compiler=(CROSS_COMPILER,)))
        return [QEMU, "-L", ARM_LIBRARIES, "-cpu", UNDER_QEMU[name][1], host_program(folder, CROSS_COMPILER), kernels]
    return [host_program(folder, "c++"), _build_with_simde(name, folder)]


@cache
def host_program(folder, compiler, *flags):
    program = folder / f"host-{compiler}-{len(flags)}"
    subprocess.run([compiler, *STRICT, *flags, "-fopenmp", HERE / "host.cpp", "-o", program, "-ldl"], check=True)
    return program


def _build_with_simde(name, folder):
    """It is compiled for AVX2, and told that it has the set's other features by their macros alone."""
    base = recipe("avx2", *UNOPTIMISED, "-Wno-psabi", f"-DINTRINSICS={zlib.crc32(INTRINSICS.read_bytes())}")
    features = [flag for flag in instruction_sets.SETS[name].flags if flag not in base.flags]
    # SIMDe must not see the macros, so they come in a second header.
    (folder / f"{name}.h").write_text("".join(f"#define __{flag[2:].upper()}__ 1\n" for flag in features))
    flags = (*base.flags, "-include", INTRINSICS.name, "-include", f"{name}.h", f"-DFEATURES={''.join(features)}")
    # Through the environment, since a temporary folder among the flags would never meet the cache.
    with mock.patch.dict(os.environ, CPLUS_INCLUDE_PATH=os.pathsep.join(map(str, (folder, HERE, SIMDE)))):
        _precompile(base.compiler + base.flags, folder)
        return build(dataclasses.replace(base, name=f"cpu-{name}-simde", flags=flags, precompiled=""))


@cache
def _precompile(command, folder):
    """Parsing SIMDe takes longer than compiling any one of the kernels' files."""
    subprocess.run([*command, "-x", "c++-header", INTRINSICS, "-o", folder / f"{INTRINSICS.name}.gch"], check=True)
