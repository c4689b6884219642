"""The options of the SIMT emulator in csrc/simt, which runs kernels of the CUDA dialect on the CPU."""

import ctypes
import os
import shlex
from collections.abc import Collection
from pathlib import Path

from moe_hal.errors import BackendUnavailableError
from moe_hal.native.builder import Recipe

# What MOE_HAL_SIMT may list.
OPTIONS = ("warp32", "reverse", "sanitize", "ucontext")

_SOURCE = Path(__file__).parent / "csrc/simt/simt.cpp"
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def recipe(name: str, directory: Path, sources: tuple[str, ...], options: Collection[str] = ()) -> Recipe:
    """Builds the sources and the emulator with the host's compiler."""
    sanitizers = _SANITIZERS if "sanitize" in options else ()
    return Recipe(
        name=f"{name}-emulated",
        directory=directory,
        sources=(*sources, str(_SOURCE)),
        compiler=tuple(shlex.split(os.environ.get("CXX") or "c++")),
        flags=(
            *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-DMOE_DIALECT_SIMT"),
            *(("-Og", "-g1", *sanitizers) if sanitizers else ("-O2",)),
            *(("-DMOE_SIMT_UCONTEXT",) if "ucontext" in options else ()),
        ),
        link_flags=sanitizers,
        remedy="install g++ or clang++, and set CXX if it is not `c++`",
    )


def chosen_options() -> list[str]:
    options = os.environ.get("MOE_HAL_SIMT", "").replace(",", " ").split()
    if unknown := [option for option in options if option not in OPTIONS]:
        raise BackendUnavailableError(f"MOE_HAL_SIMT has {unknown}, but may list only {', '.join(OPTIONS)}")
    # Without this check, loading the library would end the process.
    if "sanitize" in options and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise BackendUnavailableError(
            "MOE_HAL_SIMT=sanitize needs the sanitizer loaded first; set LD_PRELOAD=$(c++ -print-file-name=libasan.so)"
        )
    return options


def schedule(library: ctypes.CDLL, warp_size: int, options: list[str]) -> str:
    """Sets the order in which threads take turns, and describes it."""
    lanes = 32 if "warp32" in options else warp_size
    library.moe_simt_schedule(lanes, "reverse" in options)
    return ", ".join([f"{lanes}-lane warps", *(option for option in options if option != "warp32")])
