"""moe_hal's GPU kernels, with MetaX's header."""

from pathlib import Path

from moe_hal.native import CudaDialect

DIALECT = CudaDialect(
    name="metax",
    directory=Path(__file__).parent / "csrc",
    warp_size=64,
    formats=("dense", "fp8", "int4", "mxfp4", "int8", "nvfp4"),
    activations=(
        *("silu", "gelu", "gelu_tanh", "gpt_oss", "gpt_oss_alpha_beta"),
        *("relu", "relu2", "gelu_ungated", "silu_ungated"),
    ),
)
