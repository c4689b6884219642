"""DBRX keeps gate, up and down in three parameters of [E·I, H], one module below the one that is given the routes."""

from typing import Any

from torch import Tensor

from moe_hal.integrations.transformers.families.adoption import divert, serve, uses_moe_hal


def extend(code: Any) -> None:
    if hasattr(code, "use_experts_implementation"):  # A release that has taken up the interface needs nothing.
        return
    serve(code.DbrxExpertGLU, separate_matrices=("w1", "v1", "w2"), transposed_matrices=("w2",))
    divert(code.DbrxExperts, "forward", _forward, lambda experts, *_, **__: uses_moe_hal(experts.mlp))


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    y: Tensor = experts.mlp(hidden_states.reshape(-1, experts.hidden_size), top_k_index, top_k_weights)
    return y.view(hidden_states.shape[0], -1, experts.hidden_size)
