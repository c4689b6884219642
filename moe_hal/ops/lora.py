"""A `Lora` inside an op: its three arguments, their checks, and its part in backward."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_hal.ops import checks
from moe_hal.ops.grouped_gemm import GROUPED_GEMM, grouped_gemm
from moe_hal.ops.op import Values
from moe_hal.ops.weight_arguments import as_any_floats
from moe_hal.ops.weight_grad import WEIGHT_GRAD
from moe_hal.reference.formulas import sum_dtype
from moe_hal.weights.lora import Lora, as_gemm_weight, for_runs

LoraArguments = tuple[Tensor | None, Tensor | None, float]

NO_LORA: LoraArguments = None, None, 1.0


def lora_schema(name: str) -> str:
    return f"Tensor? {name}_a=None, Tensor? {name}_b=None, float {name}_scale=1.0"


def lora_arguments(name: str, lora: Lora) -> LoraArguments:
    if not isinstance(lora, Lora):
        raise TypeError(f"{name} must be a moe_hal.Lora(a, b, scale), but is {type(lora).__name__}")
    a, b, scale = lora
    if a is None:  # The op would take two for no adapter.
        raise TypeError(f"{name}.a must be a tensor of shape [E, r, in], but is None")
    return a, b, scale if type(scale) is float else checks.check_factor(f"{name}.scale", scale)


def as_lora(name: str, arguments: Any, shape: Any, legends: tuple[str, str], x: Tensor) -> Lora | None:
    """Checks an adapter for a weight of this `shape`, whose last two axes `legends` names. Rank 0 is no adapter."""
    (a, b, scale), (experts, rows, columns) = arguments, shape
    if a is None and b is None:
        return None
    first: Any = as_any_floats(f"{name}.a", a, f"[E, r, {legends[1]}]", (experts, None, columns), x)
    second: Any = as_any_floats(f"{name}.b", b, f"[E, {legends[0]}, r]", (experts, rows, a.shape[1]), x)
    if type(scale) is float and not math.isfinite(scale):
        raise ValueError(f"{name}.scale must be finite, but is {scale}")
    return Lora(first, second, scale) if a.shape[1] > 0 else None


def lora_flops(routes: int, a: Any, b: Any) -> int:
    """`a` and `b` are shapes, or None."""
    return 0 if a is None else int(2 * routes * a[1] * (a[2] + b[1]))


def update_in_steps(name: str, rows: Tensor, lora: Lora, shape: Any, offsets: Tensor, device: Any) -> Tensor:
    """What `lora` adds to the product of sorted `rows` and a weight of this `shape`, through the public operators."""
    arguments: Any = lora_arguments(name, lora)
    as_lora(name, arguments, shape, ("out", "in"), rows)
    rows = checks.autocast("rows", rows)
    a, b, offsets = for_runs(lora, offsets, rows.shape[0], rows.dtype)
    reduced = grouped_gemm(rows, a, offsets, out_dtype=sum_dtype(rows.dtype), device=device)
    return grouped_gemm((reduced * arguments[2]).to(rows.dtype), b, offsets, device=device)


class LoraInBackward:
    """The products of an adapter with sorted rows. Each passes through [N, r], so none has a weight's size.

    Attributes:
        wanted: Whether either factor needs a gradient.
    """

    def __init__(self, kept: Values, name: str, offsets: Tensor, dtype: torch.dtype) -> None:
        a, b, self._scale = (getattr(kept, f"{name}_{part}") for part in Lora._fields)
        self._a, self._b = as_gemm_weight(a, dtype), as_gemm_weight(b, dtype)
        self._kept, self._name, self._offsets = kept, name, offsets
        self.wanted = f"{name}_a" in kept.wanted or f"{name}_b" in kept.wanted

    def update(self, rows: Tensor) -> Tensor:
        """What it added in forward."""
        return self._multiply(self._reduce(rows, self._a, False), self._b, False)

    def reduce_grad(self, grad: Tensor) -> Tensor:
        """The [N, r] gradient of rows · aᵀ."""
        return self._reduce(grad, self._b, True)

    def rows_grad(self, reduced_grad: Tensor) -> Tensor:
        return self._multiply(reduced_grad, self._a, True)

    def factor_grads(self, rows: Tensor, grad: Tensor, reduced_grad: Tensor) -> dict[str, Tensor]:
        found = {}
        if (name := f"{self._name}_a") in self._kept.wanted:
            found[name] = self._factor_grad(name, reduced_grad, rows)
        if (name := f"{self._name}_b") in self._kept.wanted:
            found[name] = self._factor_grad(name, self._reduce(rows, self._a, False), grad).mT
        return found

    def _factor_grad(self, name: str, reduced: Tensor, rows: Tensor) -> Tensor:
        wide = getattr(self._kept, name).dtype != rows.dtype
        result: Tensor = WEIGHT_GRAD(reduced, rows, self._offsets, wide, self._kept.device)
        return result

    def _reduce(self, rows: Tensor, factor: Tensor, untransposed: bool) -> Tensor:
        scaled: Tensor = self._multiply(rows, factor, untransposed, wide=True) * self._scale
        return scaled.to(rows.dtype)

    def _multiply(self, rows: Tensor, factor: Tensor, untransposed: bool, wide: bool = False) -> Tensor:
        weight = factor, None, None, "dense", (0, 0, 1)
        result: Tensor = GROUPED_GEMM(rows, self._offsets, None, untransposed, wide, *weight, self._kept.device, False)
        return result
