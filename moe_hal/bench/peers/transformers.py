"""transformers' `grouped_mm` implementation of its experts, reading our very tensors."""

import torch
from torch import Tensor, nn

from moe_hal.bench.contenders import TRANSFORMERS, Contender
from moe_hal.bench.inputs import Experts
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage

PACKAGES = ("transformers",)
HAS_BACKWARD = True


def contenders(layer: Layer, storage: Storage, experts: Experts, dtype: torch.dtype) -> list[Contender]:
    if storage.format != "dense":
        return []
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
    return [Contender(TRANSFORMERS, storage, experts, lambda batch: module(batch.x, batch.ids, batch.weights))]
