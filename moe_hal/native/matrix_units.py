"""Turns a card's matrix units on only where they give its vector units' answers. An emulator can only model them."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moe_hal.backend.contract import Kernels
from moe_hal.weights.operand import Weight

# Turns the matrix kernels on or off for a float type, and says whether they are on.
Switch = Callable[[torch.dtype, bool], bool]
# Gives the results of some products on a device, for inputs of a float type.
Products = Callable[[Kernels, torch.device, torch.dtype], Tensor]


class Trial(NamedTuple):
    """The sizes of the check's products. By default each ends inside a tile, and there are too many rows to stream.

    Attributes:
        rounds: Whether results have the inputs' type. If not they are fp32.
    """

    offsets: tuple[int, ...] = (133, 133, 136, 169)
    rows: int = 171
    out: int = 150
    width: int = 72
    rounds: bool = False


def exact_products(kernels: Kernels, device: torch.device, dtype: torch.dtype, trial: Trial | None = None) -> Tensor:
    """Each kind of product, on small integers times powers of two, whose sums are exact in any order."""
    assert kernels.grouped_gemm is not None and kernels.grouped_weight_grad is not None
    generator = torch.Generator().manual_seed(0)
    ends, count, out, width, rounds = trial or Trial()
    experts = len(ends)

    def integers(low: int, high: int, *shape: int, unit: float = 1, dtype: torch.dtype = dtype) -> Tensor:
        return (torch.randint(low, high, shape, generator=generator, device="cpu") * unit).to(dtype).to(device)

    def dirty(*shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=dtype if rounds else torch.float32, device=device)

    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    # In fp16 these gradients are subnormal, which a matrix unit might flush to zero.
    rows, grad = integers(-4, 5, count, width), integers(-4, 5, count, out, unit=2.0**-20)
    dense = Weight("dense", integers(-4, 5, experts, out, width))
    codes = integers(0, 256, experts, out, width // 2, dtype=torch.uint8)
    packed = Weight("int4", codes, integers(1, 3, experts, out, 1), block_rows=1, block_columns=width)

    results = dirty(count, out), dirty(count, out), dirty(count, width), dirty(experts, out, width)
    kernels.grouped_gemm(rows, dense, offsets, None, False, results[0])
    kernels.grouped_gemm(rows, packed, offsets, None, False, results[1])
    kernels.grouped_gemm(grad, dense, offsets, None, True, results[2])
    kernels.grouped_weight_grad(grad, rows, offsets, results[3])
    return torch.cat([result.cpu().flatten() for result in results])


# The backend may be loaded under a mode that makes tensors fake, and the card would follow their null addresses.
@_disable_current_modes()
def enable_where_right(
    kernels: Kernels, device: torch.device, switch: Switch, products: Products = exact_products
) -> list[torch.dtype]:
    """Gives the types for which the matrix kernels are left on. It waits for the device, so run it once, on loading."""
    enabled = []
    for dtype in (torch.bfloat16, torch.float16):
        if not switch(dtype, True):
            continue
        switch(dtype, False)
        expected = products(kernels, device, dtype)
        switch(dtype, True)
        try:
            agrees = torch.equal(products(kernels, device, dtype), expected)
            fault = None if agrees else "their results differ from the tiled kernel's"
        except RuntimeError as error:
            fault = str(error)
        if fault is None:
            enabled.append(dtype)
        else:
            switch(dtype, False)
            message = f"moe_hal uses its slower tiled GEMM for {dtype}, since the matrix units failed their check"
            warnings.warn(f"{message}: {fault}", RuntimeWarning, stacklevel=1)
    return enabled


def describe_matrix_units(enabled: list[torch.dtype], units: str = "matrix units") -> str:
    names = " and ".join(str(dtype).removeprefix("torch.") for dtype in enabled)
    return f"{units} for {names}" if enabled else f"no {units}"
