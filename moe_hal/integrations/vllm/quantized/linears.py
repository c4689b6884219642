"""vLLM's method for a dense layer whose weight, or some of it, stays quantised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.integrations.vllm.backend import backend_reading
from moe_hal.integrations.vllm.linears import ServedLinear
from moe_hal.integrations.vllm.quantized import forms, internals
from moe_hal.integrations.vllm.quantized.config import quantizes_activations
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.ops.linear import linear
from moe_hal.weights.stored import unwrap
from moe_hal.weights.stored_matrix import StoredMatrix


class QuantizedLinear(ServedLinear, internals.LinearMethodBase):
    """A merged layer takes a GEMM for each run of rows that has a format or an NVFP4 factor of its own."""

    def __init__(self, heights: list[int]) -> None:
        self.heights, self.quantize_activations = heights, quantizes_activations()

    @classmethod
    def take_over(cls, layers: Sequence[Any], parts: Sequence[AnyWeight]) -> None:
        """Replaces the floats of layers that share one weight, such as a head and the embedding that it is tied to."""
        floats = layers[0].weight
        held = nn.ParameterList(_as_attribute(part.to(floats.device), floats.dtype) for part in parts)
        # vLLM leaves the same behind when it repacks floats, since models ask it for the type and the device.
        floats.data = floats.new_empty(0)
        for layer in layers:
            layer.parts = held
            internals.set_method(layer, cls([part.shape[-2] for part in parts]))
        forms.record(layers[0].prefix, parts)

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise TypeError("QuantizedLinear only takes over a layer that has been loaded")

    def weight_of(self, layer: Any) -> AnyWeight:
        return next(part.unwrap() for part in layer.parts if isinstance(part, StoredMatrix))

    def process_weights_after_loading(self, layer: Any) -> None:
        for part in layer.parts:
            self.backend = backend_reading(unwrap(part), layer.prefix).name

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        biases = [bias] * len(self.heights) if bias is None or len(self.heights) == 1 else bias.split(self.heights)
        outputs = [
            linear(x, part, added, quantize_activations=self.quantize_activations, device=self.backend)
            for part, added in zip(layer.parts, biases, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        rows = _look_up(layer.parts[0], ids)
        for index in range(1, len(self.heights)):
            rest = ids - sum(self.heights[:index])
            rows = torch.where(rest[..., None] >= 0, _look_up(layer.parts[index], rest), rows)
        return rows


def _look_up(part: Tensor | StoredMatrix, ids: Tensor) -> Tensor:
    ids = ids.clamp(0, part.shape[0] - 1)
    return part[ids] if isinstance(part, Tensor) else part.rows(ids)


def _as_attribute(part: AnyWeight, dtype: torch.dtype) -> nn.Parameter | StoredMatrix:
    return nn.Parameter(part, requires_grad=False) if isinstance(part, Tensor) else StoredMatrix(part, dtype)
