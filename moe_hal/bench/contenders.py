"""What is timed: one way to compute a layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_hal.bench.inputs import Batch, Experts
from moe_hal.bench.presets import Layer
from moe_hal.ops.fused_experts import fused_experts

OURS = "moe_hal"
TRANSFORMERS = "grouped_mm"


def label(name: str, format: str) -> str:
    return name if format == "dense" else f"{name} {format}"


@dataclass(frozen=True, eq=False)
class Contender:
    """One way to compute a layer.

    Attributes:
        experts: The weights that `forward` computes with, and that get gradients.
        prepare: Brings a batch to the form that `forward` takes. It is not timed.
        tolerance: The error allowed in a row, if by design it exceeds the float type's.
    """

    name: str
    format: str
    experts: Experts
    forward: Callable[[Batch], Tensor]
    prepare: Callable[[Batch], Batch] = lambda batch: batch
    tolerance: float | None = None

    def __str__(self) -> str:
        return label(self.name, self.format)

    def run(self, batch: Batch, upstream: Tensor | None) -> dict[str, Tensor]:
        """A prepared batch's output and, given `upstream`, the gradients of it and of any weights that want one."""
        if upstream is None:
            with torch.inference_mode():
                return {"output": self.forward(batch)}
        batch = batch._replace(x=batch.x.detach().requires_grad_(), weights=batch.weights.detach().requires_grad_())
        leaves = {"x": batch.x, "weights": batch.weights}
        for name, weight in self.experts._asdict().items():
            if isinstance(weight, Tensor) and weight.requires_grad:
                leaves[name] = weight
        output = self.forward(batch)
        gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
        return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def ours(layer: Layer, format: str, experts: Experts, device: str | None) -> Contender:
    w13, w2, b13, b2 = experts
    activation = layer.activation

    def forward(batch: Batch) -> Tensor:
        x, weights, ids = batch
        return fused_experts(x, w13, w2, weights, ids, activation=activation, b13=b13, b2=b2, device=device)

    return Contender(OURS, format, experts, forward, prepare=Batch.as_routed)
