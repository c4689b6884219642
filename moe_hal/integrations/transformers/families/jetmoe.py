"""JetMoE has a module for each matrix: two in its MLP, and two more for its attention's queries and output."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from moe_hal.integrations.transformers.families.adoption import (
    IMPLEMENTATION,
    divert,
    run_each_route,
    serve,
    uses_moe_hal,
)
from moe_hal.integrations.transformers.families.blocks import EXPERTS, HIDDEN, TOP_K, WIDTH, replace_method
from moe_hal.layers.shortcuts import member


def extend(code: Any) -> None:
    if hasattr(code, "use_experts_implementation"):  # A release that has taken up the interface needs nothing.
        return
    serve(code.JetMoeParallelExperts, separate_matrices=("weight",), transposed_matrices=())
    divert(code.JetMoeTopKGating, "forward", _route, lambda *_, sort=True, **__: not sort)
    sample = partial(_sample, code)
    replace_method(code.JetMoeMoE, "forward", _mlp, _is_served, sample)
    replace_method(code.JetMoeMoA, "map", _queries, _is_served, sample)
    replace_method(code.JetMoeMoA, "reduce", _attention_output, _is_served, sample)


def _sample(code: Any) -> tuple[Any, Any, Any]:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "kv_channels": 6, "num_key_value_heads": 1}
    config = code.JetMoeConfig(**sizes, num_local_experts=EXPERTS, num_experts_per_tok=TOP_K)
    mlp, attention = code.JetMoeMoE(config), code.JetMoeMoA(config)

    def run(x: Tensor) -> tuple[Tensor, ...]:
        queries, logits, routes = attention.map(x)
        return mlp(x), queries, logits, attention.reduce(queries, routes)

    return nn.ModuleList([mlp, attention]), config, run


def _is_served(block: Any) -> bool:
    return uses_moe_hal(block.input_linear) or uses_moe_hal(block.output_linear)


def _route(router: Any, x: Tensor, *, sort: bool) -> tuple[Tensor, None, Tensor, None, Tensor]:
    """Its own sorts the routes and waits for their counts. The logits keep the place where transformers reads them."""
    logits = router.layer(x).float()
    chosen, ids = logits.topk(router.top_k, dim=1)
    return ids, None, chosen.softmax(1).type_as(x), None, logits


def _mlp(block: Any, layer_input: Tensor) -> Tensor:
    x = layer_input.flatten(0, 1)
    ids, _, weights, _, _ = block.router(x, sort=False)
    if _is_bare(block.input_linear) and _is_bare(block.output_linear):
        y = ALL_EXPERTS_FUNCTIONS[IMPLEMENTATION](_JoinedExperts(block), x, ids, weights)
    else:
        gate, up = _project(block, x, ids).chunk(2, dim=-1)
        y = run_each_route(block.output_linear, block.activation(gate) * up, ids, weights).sum(1)
    result: Tensor = y.view(layer_input.shape) + block.bias
    return result


def _queries(block: Any, layer_input: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    x = layer_input.flatten(0, 1)
    ids, _, weights, _, logits = block.router(x, sort=False)
    return _project(block, x, ids).view(*layer_input.shape[:2], block.top_k, block.hidden_size), logits, (ids, weights)


def _attention_output(block: Any, layer_input: Tensor, topo_info: tuple[Tensor, Tensor]) -> Tensor:
    y = run_each_route(block.output_linear, layer_input.flatten(0, 1), *topo_info).sum(1)
    result: Tensor = y.view(*layer_input.shape[:2], block.input_size) + block.bias
    return result


def _project(block: Any, x: Tensor, ids: Tensor) -> Tensor:
    return run_each_route(block.input_linear, x[:, None].expand(-1, ids.shape[1], -1), ids)


def _is_bare(module: nn.Module) -> bool:
    """Whether its weight may be read without calling it, which adapters, offloading and FSDP all rely on."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module).__name__ == "JetMoeParallelExperts" and not hooked and "forward" not in module.__dict__


class _JoinedExperts:
    """The MLP's two modules, in the guise of the one that other families have."""

    has_gate, has_bias, is_transposed, _is_expert_parallel = True, False, False, False
    _parameters = _modules = ()
    _apply_gate = _default_apply_gate

    def __init__(self, block: Any) -> None:
        self.gate_up_proj, self.down_proj = member(block.input_linear, "weight"), member(block.output_linear, "weight")
        self.act_fn = block.activation
