"""Runs the kernels on an Intel GPU, through stock `torch.xpu`."""

import ctypes
from dataclasses import replace

import torch

from moe_hal.backend import BackendUnavailableError, Kernels
from moe_hal.native import Launch, bind, describe_matrix_units
from moe_hal_xpu import toolchain, xmx
from moe_hal_xpu.tilings import XmxTilings

_WITHOUT_A_CARD = "or set MOE_HAL_EMULATE=1 to run its kernels on the CPU"


def probe() -> str | None:
    if torch.version.xpu is None:
        return f"torch {torch.__version__} was built without XPU support; install its XPU build, {_WITHOUT_A_CARD}"
    if not torch.xpu.is_available():
        return f"torch finds no Intel GPU; check the driver, {_WITHOUT_A_CARD}"
    return None


def load() -> Kernels:
    library = _open_library()
    kernels = bind(library, _launch, formats=toolchain.FORMATS, activations=toolchain.ACTIVATIONS)
    card = torch.device("xpu", torch.xpu.current_device())
    on_xmx = xmx.enable_if_right(library, _launch(card).stream, kernels, card)
    units = describe_matrix_units(on_xmx, "XMX")
    return replace(kernels, tilings=XmxTilings(library), detail=f"{torch.xpu.get_device_name(card)}, {units}")


def _open_library() -> ctypes.CDLL:
    """The kernels are handed torch's own `sycl::queue`, so they must have been built for torch's SYCL runtime."""
    torchs = int(str(torch.version.xpu))
    remedy = f"use the icpx of oneAPI {torchs // 10_000}.{torchs // 100 % 100}, as torch did; MOE_HAL_ICPX names it"
    path = toolchain.build_for_cards()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendUnavailableError(f"the kernels do not load beside torch ({error}); {remedy}") from error
    if not toolchain.suits_torch(built_by := library.moe_xpu_compiler_version(), torchs):
        raise BackendUnavailableError(f"icpx {built_by} does not suit torch's SYCL runtime; {remedy}")
    return library


def _launch(device: torch.device) -> Launch:
    # `current_stream(device).sycl_queue` is the same address, but makes a Python object on the way.
    return Launch(torch._C._xpu_getCurrentRawStream(device.index), device.index)
