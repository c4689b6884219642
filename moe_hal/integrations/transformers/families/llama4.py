"""Llama 4 weights each expert's input, and not its output. Its own code runs every token through every expert."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from moe_hal.integrations.transformers.families.adoption import divert, run_each_route, serve, uses_moe_hal


def extend(code: Any) -> None:
    if hasattr(code, "use_experts_implementation"):  # A release that has taken up the interface needs nothing.
        return
    code.Llama4TextExperts._apply_gate = _default_apply_gate
    # PEFT lays out an adapter by `is_transposed`, and must go on doing so as it does without moe_hal.
    serve(code.Llama4TextExperts, has_gate=True, has_bias=False, is_transposed=True, hides_transposition=True)
    divert(code.Llama4TextMoe, "forward", _forward, lambda block, *_, **__: uses_moe_hal(block.experts))


def _forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    # The others' scores are zero. If a chosen one has underflowed too, any expert gives zero in its place.
    weights, ids = scores.topk(block.top_k)
    routed = run_each_route(block.experts, x[:, None] * weights[..., None], ids)
    shared = block.shared_expert(x)
    return shared + routed.sum(1).to(shared.dtype), logits
