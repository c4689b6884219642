"""The kernels' source, which is the same for every compiler."""

from pathlib import Path

DIRECTORY = Path(__file__).parent / "csrc"
KERNELS = ("exports.cpp", "gemm/tiled.cpp", "gemm/streaming.cpp", "gemm/weight_grad.cpp", "gemm/gemm.cpp")
