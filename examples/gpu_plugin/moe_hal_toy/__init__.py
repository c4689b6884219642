"""A whole GPU backend for a made-up vendor. With no such card in the world, it runs only on the emulator."""

from pathlib import Path

import torch

from moe_hal.backend import BackendSpec, hookimpl
from moe_hal.native import CudaDialect

DIALECT = CudaDialect(
    name="toy",
    directory=Path(__file__).parent / "csrc",
    warp_size=32,
    formats=("dense", "fp8", "int4", "mxfp4", "int8", "nvfp4"),
    activations=(
        *("silu", "gelu", "gelu_tanh", "gpt_oss", "gpt_oss_alpha_beta"),
        *("relu", "relu2", "gelu_ungated", "silu_ungated"),
    ),
)
RECIPE = DIALECT.recipe(
    compiler=("toycc",),
    flags=("-x", "toy", "-std=c++17", "-O3", "-fPIC"),
    link_flags=("-ltoyruntime",),
    remedy="install the Toy SDK",
)


@hookimpl
def moe_hal_backend() -> BackendSpec:
    return BackendSpec(
        name="toy",
        contract_version=1,
        device_type="cuda",
        probe=lambda: None if "+toy" in torch.__version__ else "this is not Toy's build of torch",
        load=lambda: DIALECT.load(RECIPE),
        emulator=DIALECT.emulator,
    )
