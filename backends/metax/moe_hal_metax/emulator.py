"""Builds the kernels with the host's compiler, to run on the SIMT emulator in csrc/simt."""

import ctypes
import os
import shlex
from collections.abc import Collection

from moe_hal.backend import BackendUnavailableError, Kernels
from moe_hal.native import Launch, Recipe, bind, build
from moe_hal_metax import sources

# What MOE_HAL_SIMT may list.
OPTIONS = ("warp32", "reverse", "sanitize", "ucontext")

_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def recipe(options: Collection[str] = ()) -> Recipe:
    sanitizers = _SANITIZERS if "sanitize" in options else ()
    return Recipe(
        name="metax-emulated",
        directory=sources.DIRECTORY,
        sources=(*sources.KERNELS, "simt/simt.cpp"),
        compiler=tuple(shlex.split(os.environ.get("CXX") or "c++")),
        flags=(
            *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-DMOE_DIALECT_SIMT"),
            *(("-Og", "-g1", *sanitizers) if sanitizers else ("-O2",)),
            *(("-DMOE_SIMT_UCONTEXT",) if "ucontext" in options else ()),
        ),
        link_flags=sanitizers,
        remedy="install g++ or clang++, and set CXX if it is not `c++`",
    )


def load() -> Kernels:
    options = _chosen_options()
    library = ctypes.CDLL(str(build(recipe(options))))
    warp_size = 32 if "warp32" in options else 64
    library.moe_simt_schedule(warp_size, "reverse" in options)
    detail = ", ".join([f"{warp_size}-lane warps", *(option for option in options if option != "warp32")])
    return bind(library, lambda _: Launch(), formats=sources.FORMATS, activations=sources.ACTIVATIONS, detail=detail)


def _chosen_options() -> list[str]:
    options = os.environ.get("MOE_HAL_SIMT", "").replace(",", " ").split()
    if unknown := [option for option in options if option not in OPTIONS]:
        raise BackendUnavailableError(f"MOE_HAL_SIMT has {unknown}, but may list only {', '.join(OPTIONS)}")
    # Without this check, loading the library would end the process.
    if "sanitize" in options and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise BackendUnavailableError(
            "MOE_HAL_SIMT=sanitize needs the sanitizer loaded first; set LD_PRELOAD=$(c++ -print-file-name=libasan.so)"
        )
    return options
