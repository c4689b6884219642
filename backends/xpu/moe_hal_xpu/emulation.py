"""Runs the kernels on Intel's OpenCL CPU device, on CPU tensors."""

import ctypes
import hashlib
import os
import re
import shutil
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from moe_hal.backend import BackendUnavailableError, Kernels
from moe_hal.native import Launch, bind, cache_directory
from moe_hal_xpu import toolchain, xmx
from moe_hal_xpu.tilings import XmxTilings


def probe() -> str | None:
    if shutil.which(toolchain.compiler()) is None:
        return f"the compiler {toolchain.compiler()!r} was not found; {toolchain.REMEDY}"
    if _tbb() is None:
        return "the OpenCL CPU device needs Intel's TBB: pip install tbb"
    return None


def load() -> Kernels:
    # With no stream, the library takes its own queue and waits for it.
    return bind(
        library(),
        lambda _: Launch(),
        formats=toolchain.FORMATS,
        activations=toolchain.ACTIVATIONS,
        tilings=XmxTilings(library()),
        detail="SYCL on the OpenCL CPU device, with XMX modelled",
    )


@cache
def library() -> ctypes.CDLL:
    path = toolchain.build_for_emulation()
    # Ahead of conda's TBB, which needs a newer libstdc++ than the one that torch has loaded.
    ctypes.CDLL(str(_tbb()))
    if torch.version.xpu is None:  # Otherwise torch has loaded its own runtime, and a process has room for one.
        _keep_machine_code()
        compiler = Path(str(shutil.which(toolchain.compiler()))).resolve()
        ctypes.CDLL(str(compiler.parent.parent / "lib/libsycl.so"))
    loaded = ctypes.CDLL(str(path))
    loaded.moe_xpu_emulation_queue.restype = ctypes.c_int64
    loaded.moe_last_error.restype = ctypes.c_char_p
    if (queue := loaded.moe_xpu_emulation_queue()) < 0:
        cause = loaded.moe_last_error().decode(errors="replace")
        raise BackendUnavailableError(f"SYCL finds no CPU device; it needs Intel's OpenCL CPU runtime ({cause})")
    for dtype in xmx.DTYPES:
        xmx.switch(loaded, queue, dtype, True)
    return loaded


def _keep_machine_code() -> None:
    """The CPU device takes seconds to compile a kernel, and SYCL keeps the result on disk only if asked."""
    # SYCL goes by the processor's name, which several generations may share.
    flags = re.findall(rb"^flags.*", Path("/proc/cpuinfo").read_bytes(), re.MULTILINE)[:1]
    if flags and os.access(cache_directory(), os.W_OK) and "SYCL_CACHE_PERSISTENT" not in os.environ:
        folder = cache_directory() / f"xpu-cpu-device-{hashlib.sha256(flags[0]).hexdigest()[:16]}"
        os.environ.update(SYCL_CACHE_PERSISTENT="1", SYCL_CACHE_DIR=str(folder))


def _tbb() -> Path | None:
    try:
        files = metadata.files("tbb") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(str(file.locate())) for file in files if file.name == "libtbb.so.12"), None)
