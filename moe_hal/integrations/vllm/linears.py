"""vLLM's dense layers on the CPU: floats where the backend beats torch, and formats that vLLM has no kernel for."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from moe_hal.integrations.vllm import internals
from moe_hal.integrations.vllm.backend import backend_reading, serving_backend
from moe_hal.ops.linear import linear, torch_is_faster
from moe_hal.weights.formats import QuantizedWeight


class ServedLinear:
    """Runs a quantised layer on moe_hal. It comes before one of vLLM's linear methods among a class's bases."""

    supports_pre_processed_weights = False
    quantize_activations = False

    def weight_of(self, layer: Any) -> Tensor | QuantizedWeight:
        """The weight, with one expert. Each forward calls this, perhaps under the compiler, so it must not copy."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        """A subclass that converts its weight calls this afterwards."""
        self.backend = backend_reading(self.weight_of(layer), getattr(layer, "prefix", "the head")).name

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = self.weight_of(layer)
        return linear(x, weight, bias, quantize_activations=self.quantize_activations, device=self.backend)


@dataclass(frozen=True)
class FloatLinear:
    """Takes the place of the GEMM that vLLM chooses for a float layer."""

    backend: str

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Detached, it is no longer of vLLM's subclass, and so goes straight to its plan.
        return linear(x, weight.detach(), bias, device=self.backend)


def float_kernel_for(layer: nn.Module) -> FloatLinear | None:
    """None leaves the layer to vLLM, whose packed GEMMs need the same matrix instructions that make torch's faster."""
    weight: Any = layer.weight
    if weight.ndim != 2 or weight.is_meta:
        return None
    backend = serving_backend(weight.device).name
    return None if torch_is_faster(weight, backend) else FloatLinear(backend)


def served_weight(layer: nn.Module) -> Tensor | QuantizedWeight | None:
    """The weight of a linear layer or head, if moe_hal runs it."""
    method = getattr(layer, "quant_method", None)
    if isinstance(method, ServedLinear):
        return method.weight_of(layer)
    weight: Any = layer.weight if isinstance(internals.cpu_linear_of(layer), FloatLinear) else None
    return weight  # type: ignore[no-any-return]
