"""Builds and loads the C++ kernels."""

import ctypes
import os
import shlex
from pathlib import Path

import torch

from moe_hal.backend import Kernels
from moe_hal.native import DTYPE_CODES, Launch, Recipe, bind, build
from moe_hal_cpu import instruction_sets

_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    # Panels hold words, floats or bf16 pairs by turns.
    "-fno-strict-aliasing",
    # A compiler might fuse a multiply and an add in one tile shape only, and a token's bits would depend on its batch.
    "-ffp-contract=off",
    # On Arm, GCC would hoist a tile's loads until its sums spill. Clang has no such pass, and would warn.
    *("-fno-schedule-insns", "-Wno-ignored-optimization-argument"),
)
_MATRIX_FEATURES = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
_SPIN_ROUNDS = 5_000_000
_FORMATS = ("dense", "fp8", "int4", "mxfp4", "int8", "nvfp4")
_ACTIVATIONS = (
    *("silu", "gelu", "gelu_tanh", "gpt_oss", "gpt_oss_alpha_beta"),
    *("relu", "relu2", "gelu_ungated", "silu_ungated"),
)


def recipe(instruction_set: str) -> Recipe:
    return Recipe(
        name=f"cpu-{instruction_set}",
        directory=Path(__file__).parent / "csrc",
        compiler=tuple(shlex.split(os.environ.get("CXX") or "c++")),
        flags=(*_FLAGS, *instruction_sets.SETS[instruction_set].flags),
        precompiled="gemm/matrix.h",
        remedy="install g++ or clang++ (set CXX if it is not `c++`), or run `moe-hal build` where there is one",
    )


def load(instruction_set: str) -> Kernels:
    return open_library(build(recipe(instruction_set)), instruction_set)


def open_library(path: Path, detail: str) -> Kernels:
    library = ctypes.CDLL(str(path))
    # Looked up through torch, so that it is the OpenMP runtime which torch's threads belong to, whichever that is.
    library.moe_use_thread_pool(ctypes.CDLL(torch._C.__file__).GOMP_parallel)
    return kernels_of(library, detail)


def kernels_of(library: ctypes.CDLL, detail: str) -> Kernels:
    library.moe_spin.restype = ctypes.c_int64
    library.moe_spin.argtypes = (ctypes.c_int64, ctypes.c_int, ctypes.c_int64)

    def spin(dtype: torch.dtype) -> int:
        code = DTYPE_CODES[torch.uint8 if dtype == torch.int8 else dtype]
        return int(library.moe_spin(code, torch.get_num_threads(), _SPIN_ROUNDS))

    return bind(
        library,
        _launch,
        formats=_FORMATS,
        quantizes_activations=("int4", "mxfp4", "int8", "nvfp4"),
        activations=_ACTIVATIONS,
        batch_invariant=True,
        detail=detail,
        spin=spin,
        spins_integers=True,
        beats_torch=types_beating_torch(detail),
    )


def types_beating_torch(instruction_set: str) -> tuple[torch.dtype, ...]:
    """16-bit floats, unless torch has matrix instructions for them. For fp32 it has a tuned BLAS everywhere."""
    if instruction_set == "portable" and instruction_sets.architecture() != "aarch64":
        return ()
    present = instruction_sets.processor_features()
    return tuple(dtype for dtype, features in _MATRIX_FEATURES.items() if present.isdisjoint(features))


def _launch(device: torch.device) -> Launch:
    return Launch(0, 0, torch.get_num_threads())
