"""The record of which kernels a case reached, and who served them."""

from typing import Any, NamedTuple

from moe_hal.backend.contract import BASIC_KERNELS, ExpertWeights
from moe_hal.conformance.kit.inputs import dtype_name
from moe_hal.weights.operand import Weight

INTEGER = "integer"


class KernelCall(NamedTuple):
    kernel: str
    format: str = "dense"
    dtype: str = INTEGER
    own: bool = True

    @property
    def row(self) -> str:
        """Its row in the table."""
        return self.kernel if self.format == "dense" else f"{self.kernel} {self.format}"

    @property
    def stood_in(self) -> bool:
        """Whether the reference did the work. A fused kernel that is composed of basic ones is no stand-in."""
        return not self.own and self.kernel in BASIC_KERNELS


def describe_call(kernel: str, arguments: tuple[Any, ...], own: bool) -> KernelCall:
    first, second = arguments[:2]
    weight = second.w13 if isinstance(second, ExpertWeights) else second
    format = weight.format if isinstance(weight, Weight) else "dense"
    return KernelCall(kernel, format, dtype_name(first.dtype) if first.is_floating_point() else INTEGER, own)
