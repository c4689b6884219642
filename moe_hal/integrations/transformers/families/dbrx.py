"""DBRX keeps gate, up and down in three parameters of [E·I, H], one module below the one that is given the routes."""

from functools import partial
from typing import Any

from torch import Tensor

from moe_hal.integrations.transformers.families.adoption import serve, uses_moe_hal
from moe_hal.integrations.transformers.families.blocks import EXPERTS, HIDDEN, TOP_K, WIDTH, replace_method


def extend(code: Any) -> None:
    if hasattr(code, "use_experts_implementation"):  # A release that has taken up the interface needs nothing.
        return
    serve(code.DbrxExpertGLU, separate_matrices=("w1", "v1", "w2"), transposed_matrices=("w2",))
    is_served, sample = lambda experts: uses_moe_hal(experts.mlp), partial(_sample, code)
    replace_method(code.DbrxExperts, "forward", _forward, is_served, sample)


def _sample(code: Any) -> tuple[Any, Any, Any]:
    sizes = {"ffn_hidden_size": WIDTH, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K}
    config = code.DbrxConfig(d_model=HIDDEN, n_heads=1, ffn_config=sizes)
    block = code.DbrxFFN(config)
    return block, config, lambda x: (block(x),)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    y: Tensor = experts.mlp(hidden_states.reshape(-1, experts.hidden_size), top_k_index, top_k_weights)
    return y.view(hidden_states.shape[0], -1, experts.hidden_size)
