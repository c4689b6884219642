"""Runs the CUDA backend on CPU tensors, through Triton's compiler and launcher, over a driver that executes nothing.

A process cannot unload a driver, so this is for one that does nothing else.
"""

import ctypes
import dataclasses
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import moe_hal_cuda
from moe_hal.backend.selection import temporary_backend
from moe_hal_cuda.gpu import Gpu

BACKEND = "stub_cuda"


@dataclasses.dataclass
class Machine:
    """What torch would keep: the current device and stream, and the device that CPU tensors are taken to be on."""

    library: ctypes.CDLL
    device: int = 0
    stream: int = 0
    tensors_device: int = 0

    @contextmanager
    def on_device(self, index: int | None) -> Iterator[None]:
        previous, self.device = self.device, self.tensors_device if index is None else index
        try:
            yield
        finally:
            self.device = previous


@contextmanager
def stub_machine() -> Iterator[Machine]:
    """While it lasts, `device=BACKEND` is the CUDA backend."""
    spec = dataclasses.replace(moe_hal_cuda.moe_hal_backend(), name=BACKEND, device_type="cpu", probe=lambda: None)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder):
        machine = Machine(_built_in(Path(folder)))
        _activate(machine)
        with temporary_backend(dataclasses.replace(spec, emulator=None)):
            yield machine


def _built_in(folder: Path) -> ctypes.CDLL:
    """Once it is loaded under the real driver's name, Triton's modules find it by that."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    headers = Path(nvidia.__file__).with_name("include")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "-isystem", headers, source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    return ctypes.CDLL(str(library))


def _activate(machine: Machine) -> None:
    cuda: Any = torch.cuda
    cuda.device, cuda.current_device = machine.on_device, lambda: machine.device
    cuda.get_device_capability, cuda.get_device_name = lambda index: (9, 0), lambda: "a driver that executes nothing"
    driver = nvidia.CudaDriver()
    driver.get_current_stream = lambda index: machine.stream
    triton.runtime.driver.set_active(driver)

    def initialise(gpu: Gpu, index: None, original: Any = Gpu.__init__) -> None:
        original(gpu, machine.tensors_device)  # A CPU tensor has no index.

    mock.patch.object(Gpu, "__init__", initialise).start()
