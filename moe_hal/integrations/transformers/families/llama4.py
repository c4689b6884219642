"""Llama 4 weights each expert's input, and not its output. Its own code runs every token through every expert."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from moe_hal.integrations.transformers.families.adoption import run_each_route, serve, uses_moe_hal
from moe_hal.integrations.transformers.families.blocks import EXPERTS, HIDDEN, TOP_K, WIDTH, replace_method


def extend(code: Any) -> None:
    if hasattr(code, "use_experts_implementation"):  # A release that has taken up the interface needs nothing.
        return
    code.Llama4TextExperts._apply_gate = _default_apply_gate
    # PEFT lays out an adapter by `is_transposed`, and must go on doing so as it does without moe_hal.
    serve(code.Llama4TextExperts, has_gate=True, has_bias=False, is_transposed=True, hides_transposition=True)
    is_served, sample = lambda block: uses_moe_hal(block.experts), partial(_sample, code)
    replace_method(code.Llama4TextMoe, "forward", _forward, is_served, sample)


def _sample(code: Any) -> tuple[Any, Any, Any]:
    config = code.Llama4TextConfig(
        hidden_size=HIDDEN, intermediate_size=WIDTH, num_local_experts=EXPERTS, num_experts_per_tok=TOP_K
    )
    block = code.Llama4TextMoe(config)
    return block, config, block


def _forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    # The others' scores are zero. If a chosen one has underflowed too, any expert gives zero in its place.
    weights, ids = scores.topk(block.top_k)
    routed = run_each_route(block.experts, x[:, None] * weights[..., None], ids)
    shared = block.shared_expert(x)
    return shared + routed.sum(1).to(shared.dtype), logits
