"""What is timed: one way to compute a layer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moe_hal.backend.selection import get_backend
from moe_hal.bench.inputs import Batch, Experts
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage
from moe_hal.ops.fused_experts import fused_experts

OURS = "moe_hal"
OURS_QUANTIZING = "moe_hal-a8"
TRANSFORMERS = "grouped_mm"


def label(name: str, weights: str) -> str:
    return name if weights == "dense" else f"{name} {weights}"


@dataclass(frozen=True, eq=False)
class Contender:
    """One way to compute a layer.

    Attributes:
        experts: The weights that `forward` computes with, and that get gradients.
        prepare: Brings a batch to the form that `forward` takes. It is not timed.
        quantizes_activations: It rounds each GEMM's input to 8 bits.
        is_yardstick: All of our contenders are compared with it, whatever their weights.
        factors: Those of the adapters that `forward` applies, by name. They get gradients.
    """

    name: str
    storage: Storage
    experts: Experts
    forward: Callable[[Batch], Tensor]
    prepare: Callable[[Batch], Batch] = lambda batch: batch
    quantizes_activations: bool = False
    is_yardstick: bool = False
    factors: dict[str, Tensor] = field(default_factory=dict)

    def __str__(self) -> str:
        return label(self.name, str(self.storage))

    @property
    def is_ours(self) -> bool:
        return self.name in (OURS, OURS_QUANTIZING)

    @property
    def trains(self) -> bool:
        return any(tensor.requires_grad for tensor in self.experts.tensors())

    def passes(self, backward: bool) -> int:
        """How many times a call does the arithmetic of a forward one."""
        return 1 + backward + self.trains

    def weight_bytes(self, batch: Batch, backward: bool) -> float:
        """The chosen experts are read once each way, and every expert's gradient is written."""
        chosen = len(batch.ids.unique()) / self.experts.w2.shape[0]
        return self.experts.nbytes * (chosen * (1 + backward) + self.trains)

    def run(self, batch: Batch, upstream: Tensor | None) -> dict[str, Tensor]:
        """A prepared batch's output and, given `upstream`, the gradients of it and of any weights that want one."""
        if upstream is None:
            with torch.inference_mode():
                return {"output": self.forward(batch)}
        batch = batch._replace(x=batch.x.detach().requires_grad_(), weights=batch.weights.detach().requires_grad_())
        leaves = {"x": batch.x, "weights": batch.weights, **self.factors}
        for name, weight in self.experts._asdict().items():
            if isinstance(weight, Tensor) and weight.requires_grad:
                leaves[name] = weight
        output = self.forward(batch)
        gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
        return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def activation_choices(format: str, device: str | None, quantize_activations: bool) -> tuple[bool, ...]:
    """The values of `quantize_activations` to time. Where the backend keeps floats, both would run the same code."""
    rounds = quantize_activations and format in get_backend(device).kernels.quantizes_activations
    return (False, True) if rounds else (False,)


def ours(
    layer: Layer, storage: Storage, experts: Experts, device: str | None, quantize_activations: bool = False
) -> Contender:
    w13, w2, b13, b2 = experts
    activation = layer.activation

    def forward(batch: Batch) -> Tensor:
        x, weights, ids = batch
        return fused_experts(
            x,
            w13,
            w2,
            weights,
            ids,
            activation=activation,
            b13=b13,
            b2=b2,
            quantize_activations=quantize_activations,
            device=device,
        )

    name = OURS_QUANTIZING if quantize_activations else OURS
    return Contender(name, storage, experts, forward, Batch.as_routed, quantize_activations)
