"""vLLM's method for the routed experts of a quantised checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.integrations.vllm.experts import Matrices, ServedExperts
from moe_hal.integrations.vllm.quantized import forms
from moe_hal.integrations.vllm.quantized.checkpoint import Checkpoint
from moe_hal.integrations.vllm.quantized.config import quantizes_activations
from moe_hal.integrations.vllm.quantized.expert_shares import ExpertsLayer, read_share
from moe_hal.integrations.vllm.quantized.expert_tensors import ROLES, ExpertTensors
from moe_hal.integrations.vllm.refusals import UnservedError
from moe_hal.options import Activation
from moe_hal.weights.stored import StoredWeight, unwrap


class QuantizedExperts(ServedExperts):
    """The layer has no weights until `load` gives it them, in whatever forms the checkpoint has, floats included."""

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        self.quantize_activations = quantizes_activations()
        self._device = torch.get_default_device()

    def load(self, layer: Any, checkpoint: Checkpoint, found: ExpertTensors) -> None:
        share = read_share(checkpoint, found, self._describe(layer))
        forms.record(layer.layer_name, share)
        for name, weight in zip(("w13", "w2", "w13_bias", "w2_bias"), share, strict=True):
            if weight is None or isinstance(weight, Tensor):
                layer.register_buffer(name, None if weight is None else weight.to(self._device), persistent=False)
            else:
                layer.register_module(name, StoredWeight(weight.to(self._device)))

    def weights_of(self, layer: Any) -> tuple[Matrices, Matrices]:
        return unwrap(layer.w13), unwrap(layer.w2)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not hasattr(layer, "w2"):
            raise UnservedError(str(layer.layer_name), "its weights were left to a loader that is not moe_hal's")
        super().process_weights_after_loading(layer)

    def _describe(self, layer: Any) -> ExpertsLayer:
        moe, activation = layer.moe_config, self.activation
        if not isinstance(activation, Activation):  # Only the order of its rows matters here.
            activation = Activation("silu" if moe.is_act_and_mul else "relu")
        places = range(moe.num_experts) if layer.expert_map is None else layer.expert_map.tolist()[: moe.num_experts]
        held = sorted((expert for expert, place in enumerate(places) if place >= 0), key=places.__getitem__)
        names = {layer.ckpt_gate_proj_name: "gate", layer.ckpt_up_proj_name: "up", layer.ckpt_down_proj_name: "down"}
        return ExpertsLayer(
            moe.num_experts,
            moe.hidden_dim,
            moe.intermediate_size,
            activation,
            moe.has_bias,
            held,
            moe.tp_rank,
            moe.tp_size,
            layer.is_fused_checkpoint_transposed,
            ROLES | names,
        )
