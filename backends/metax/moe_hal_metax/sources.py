"""The kernels' source, which is the same for every compiler."""

from pathlib import Path

DIRECTORY = Path(__file__).parent / "csrc"
KERNELS = ("exports.cpp", "gemm/tiled.cpp", "gemm/streaming.cpp", "gemm/weight_grad.cpp", "gemm/gemm.cpp")

# What those kernels implement.
FORMATS = ("dense", "fp8", "int4", "mxfp4")
ACTIVATIONS = (
    *("silu", "gelu", "gelu_tanh", "gpt_oss", "gpt_oss_alpha_beta"),
    *("relu", "relu2", "gelu_ungated", "silu_ungated"),
)
