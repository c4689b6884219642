"""The kernels' source, which is the same for every compiler."""

from pathlib import Path

DIRECTORY = Path(__file__).parent / "csrc"
KERNELS = ("exports.cpp", "gemm/tiled.cpp", "gemm/streaming.cpp", "gemm/weight_grad.cpp", "gemm/gemm.cpp")

# For compilers of gcc's and clang's kind. Wide accesses read floats as words, and mxcc is known to act on aliasing.
FLAGS = ("-fPIC", "-fno-strict-aliasing")
