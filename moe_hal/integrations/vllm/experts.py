"""vLLM's methods for a layer's routed experts. vLLM routes, runs the shared experts, and sums over the workers."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.integrations.vllm.activations import activation_of
from moe_hal.integrations.vllm.backend import backend_reading
from moe_hal.integrations.vllm.internals import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from moe_hal.ops.experts_in_steps import experts_in_steps
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.options import Activation
from moe_hal.weights.formats import QuantizedWeight

Matrices = Tensor | QuantizedWeight


class ServedExperts(FusedMoEMethodBase):
    """Runs a layer's experts on moe_hal. A subclass makes the weights, and gives them in `weights_of`.

    It may come before one of vLLM's own methods among a class's bases, which then lends only its `create_weights`.
    """

    # These undo what such a method says about its own kernel.
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_expert_substitution = supports_pre_processed_weights = False
    maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes

    quantize_activations = False

    def __init__(self, moe: Any) -> None:
        # Not `super()`: the constructors of vLLM's methods choose a kernel, and raise where they find none.
        FusedMoEMethodBase.__init__(self, moe)
        self.activation = activation_of(moe)

    def weights_of(self, layer: Any) -> tuple[Matrices, Matrices]:
        """`w13` and `w2`. Each forward calls this, perhaps under the compiler, so it must not copy."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        """A subclass that converts its weights calls this afterwards."""
        for weight in self.weights_of(layer):
            self.backend = backend_reading(weight, layer.layer_name).name

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        run: Any = fused_experts if isinstance(self.activation, Activation) else experts_in_steps
        result: Tensor = run(
            x,
            *self.weights_of(layer),
            topk_weights,
            topk_ids,
            activation=self.activation,
            b13=getattr(layer, "w13_bias", None),
            b2=getattr(layer, "w2_bias", None),
            expert_map=layer.expert_map,
            quantize_activations=self.quantize_activations,
            device=self.backend,
        )
        return result


class FloatExperts(ServedExperts, UnquantizedFusedMoEMethod):
    """Reads the parameters that vLLM has loaded, where they lie."""

    def weights_of(self, layer: Any) -> tuple[Matrices, Matrices]:
        return layer.w13_weight, layer.w2_weight
