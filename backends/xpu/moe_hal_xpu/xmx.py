"""The XMX kernel's switch, and the check that guards it on a card."""

import ctypes
from functools import partial

import torch
from torch import Tensor

from moe_hal.backend import Kernels
from moe_hal.native import Trial, enable_where_right, exact_products
from moe_hal_xpu.tilings import XmxTilings

DTYPES = (torch.bfloat16, torch.float16)

# Block loads can read every size, and each ends inside a tile. The first run gives rows to all of the largest tile's
# sub-groups, so that they meet at its barrier. Results have the inputs' type, which takes them through block stores.
_SHAPE = Trial(offsets=(200, 200, 203, 236), rows=238, out=264, width=160, rounds=True)


def switch(library: ctypes.CDLL, queue: int, dtype: torch.dtype, on: bool) -> bool:
    """Turns the kernel on or off for a float type, and says whether it is on."""
    return bool(library.moe_xpu_enable_xmx(ctypes.c_void_p(queue if on else None), dtype == torch.float16) == 1)


def enable_if_right(library: ctypes.CDLL, queue: int, kernels: Kernels, device: torch.device) -> list[torch.dtype]:
    """Gives the types for which the kernel is left on. It waits for the device, so it runs once, on loading."""
    return enable_where_right(kernels, device, partial(switch, library, queue), partial(_products, library))


def _products(library: ctypes.CDLL, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Between them, the two tiles use every block message, the split barrier and the split along the depth."""
    results = []
    for tiling in ("16x64", "256x256"):
        with XmxTilings(library).forced(tiling):
            results.append(exact_products(kernels, device, dtype, _SHAPE))
    return torch.cat(results)
