"""The function that transformers calls in place of an experts module's own `forward`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from moe_hal.backend.selection import Device, get_backend
from moe_hal.integrations.transformers.activations import fusable_activation
from moe_hal.integrations.transformers.weights import read_weights
from moe_hal.layers.linear import Linear
from moe_hal.ops.checks import autocasting, check_flag
from moe_hal.ops.experts_in_steps import experts_in_steps
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.weights.lora import Lora

IMPLEMENTATION = "moe_hal"


def register(device: Device = None, *, quantize_activations: bool = False) -> None:
    """Makes `"moe_hal"` a valid `experts_implementation`. The last call's options hold for every model using it.

    They also hold for the layers of `replace_linears` that have none of their own.

    Args:
        device: The backend. Left out, it follows each model's tensors.
        quantize_activations: As for `fused_experts`. Weights that are not quantised ignore it.

    Raises:
        ValueError: No backend has that name.
        BackendUnavailableError: It cannot run here.
    """
    check_flag("quantize_activations", quantize_activations)
    if device is not None:
        get_backend(device)  # Better to fail now than after a model has loaded.
    forward = partial(experts_forward, device=device, quantize_activations=quantize_activations)
    ExpertsInterface.register(IMPLEMENTATION, forward)
    Linear.backend, Linear.quantize_activations = device, quantize_activations


def ensure_registered() -> None:
    if IMPLEMENTATION not in ALL_EXPERTS_FUNCTIONS:
        register()


def experts_modules(model: nn.Module) -> list[Any]:
    """The modules that take an `experts_implementation`, and not the wrappers that forward their attributes."""
    return [module for module in model.modules() if "is_transposed" in vars(module) and hasattr(module, "_apply_gate")]


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    device: Device = None,
    quantize_activations: bool = False,
    lora13: Lora | None = None,
    lora2: Lora | None = None,
    part: Callable[[Any], Any] | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, in the type of `hidden_states`."""
    experts = read_weights(module, part)
    x, ids = hidden_states, top_k_index
    if isinstance(experts.w13, Tensor) and experts.w13.dtype != x.dtype and not autocasting(x.device.type):
        x = x.to(experts.w13.dtype)  # As transformers does, for models that keep some layers in fp32.
    # Releases without this flag may send the ids of other ranks' experts to any module.
    if getattr(module, "_is_expert_parallel", True):
        ids = ids.masked_fill(ids >= experts.w13.shape[0], -1)

    normalizes = getattr(module, "has_post_expert_norm", False)
    activation = None if normalizes else fusable_activation(module)
    w13, w2, b13, b2 = experts
    options: dict[str, Any] = {"b13": b13, "b2": b2, "quantize_activations": quantize_activations, "device": device}
    options["lora13"], options["lora2"] = lora13, lora2
    if activation is None:
        gate = module._apply_gate if module.has_gate else module.act_fn
        norm = module._apply_post_expert_norm if normalizes else None
        y = experts_in_steps(x, w13, w2, top_k_weights, ids, activation=gate, after=norm, **options)
    else:
        y = fused_experts(x, w13, w2, top_k_weights, ids, activation=activation, **options)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
