"""The implementations that are timed. A new peer is one more function here, named in `peers`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from moe_hal.bench.inputs import Batch, Experts
from moe_hal.bench.presets import Layer
from moe_hal.operators.experts import fused_experts

OURS = "moe_hal"
TRANSFORMERS = "grouped_mm"


@dataclass(frozen=True, eq=False)
class Contender:
    """One way to compute a layer. `experts` are the weights that `forward` reads, and that get gradients."""

    name: str
    format: str
    experts: Experts
    forward: Callable[[Batch], Tensor]

    def __str__(self) -> str:
        return self.name if self.format == "dense" else f"{self.name} {self.format}"

    def run(self, batch: Batch, upstream: Tensor | None) -> dict[str, Tensor]:
        """The output and, given the `upstream` gradient, those of the batch and of any weights that want one."""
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

    return Contender(OURS, format, experts, forward)


def peers(layer: Layer, experts: Experts) -> list[Contender]:
    """Those that are installed, reading the same dense weights."""
    return [_transformers(layer, experts)] if find_spec("transformers") else []


def _transformers(layer: Layer, experts: Experts) -> Contender:
    from transformers import AutoConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = AutoConfig.for_model(
        "gpt_oss" if layer.gpt_oss else "qwen3_moe",
        hidden_size=layer.hidden,
        intermediate_size=layer.width,
        moe_intermediate_size=layer.width,
        num_local_experts=layer.experts,
        experts_implementation=TRANSFORMERS,
    )
    with torch.device("meta"):
        module: nn.Module = GptOssExperts(config) if layer.gpt_oss else Qwen3MoeExperts(config)

    # Plain attributes rather than parameters, so that both contenders differentiate the very same tensors.
    names = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
    for name, tensor in zip(names, experts, strict=True):
        if isinstance(tensor, Tensor):
            delattr(module, name)
            setattr(module, name, tensor.mT if layer.gpt_oss and tensor.ndim == 3 else tensor)
    return Contender(TRANSFORMERS, "dense", experts, lambda batch: module(batch.x, batch.ids, batch.weights))
