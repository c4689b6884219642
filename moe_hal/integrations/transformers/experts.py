"""The function that transformers calls in place of an experts module's own `forward`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from moe_hal.backend.selection import Device, get_backend
from moe_hal.integrations.transformers.activations import fusable_activation
from moe_hal.integrations.transformers.weights import ModuleWeights, read_weights
from moe_hal.operators.experts import fused_experts, grouped_gemm
from moe_hal.operators.layout import combine, permute
from moe_hal.torch_ops.library import autocasting

IMPLEMENTATION = "moe_hal"


def register(device: Device = None) -> None:
    """Makes `"moe_hal"` a valid `experts_implementation`. A later call changes the backend of every model using it.

    Args:
        device: The backend. Left out, it follows each model's tensors.

    Raises:
        ValueError: No backend has that name.
        BackendUnavailableError: It cannot run here.
    """
    if device is not None:
        get_backend(device)  # Better to fail now than after a model has loaded.
    ExpertsInterface.register(IMPLEMENTATION, partial(experts_forward, device=device))


def experts_modules(model: nn.Module) -> list[Any]:
    """The modules that take an `experts_implementation`. A model with none accepts the setting and ignores it."""
    return [module for module in model.modules() if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")]


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, device: Device = None
) -> Tensor:
    """The weighted sum of each token's experts, in the type of `hidden_states`."""
    experts = read_weights(module)
    x, ids = hidden_states, top_k_index
    if isinstance(experts.w13, Tensor) and experts.w13.dtype != x.dtype and not autocasting(x.device.type):
        x = x.to(experts.w13.dtype)  # As transformers does, for models that keep some layers in fp32.
    # Releases without this flag may send the ids of other ranks' experts to any module.
    if getattr(module, "_is_expert_parallel", True):
        ids = ids.masked_fill(ids >= experts.w13.shape[0], -1)

    normalizes = getattr(module, "has_post_expert_norm", False)
    activation = None if normalizes else fusable_activation(module)
    if activation is None:
        y = _in_steps(module, x, experts, top_k_weights, ids, normalizes, device)
    else:
        w13, w2, b13, b2 = experts
        y = fused_experts(x, w13, w2, top_k_weights, ids, activation=activation, b13=b13, b2=b2, device=device)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _in_steps(
    module: Any, x: Tensor, experts: ModuleWeights, weights: Tensor, ids: Tensor, normalizes: bool, device: Device
) -> Tensor:
    """Calls the module's own activation between two grouped GEMMs, and its own norm after them."""
    rows, offsets, slots = permute(x, ids, experts.w13.shape[0], device=device)
    rows = grouped_gemm(rows, experts.w13, offsets, bias=experts.b13, device=device)
    hidden = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = grouped_gemm(hidden.to(rows.dtype), experts.w2, offsets, bias=experts.b2, device=device)
    if normalizes:
        # Leaving out the last offset gives the unused rows after it a valid expert too.
        row_experts = torch.bucketize(torch.arange(rows.shape[0], device=rows.device), offsets[:-1], right=True)
        rows = module._apply_post_expert_norm(rows, row_experts)
    return combine(rows, slots, weights, device=device)
