"""The settings in docs/migrating.md against megatron-core's own router.

It needs a process group and changes torch's global settings, so it is imported only on a rank of its own.
"""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from rank_pools import on_ranks
from torch import distributed
from torch.testing import assert_close

from moe_hal import Groups, MoE, record_routes, route

H, E, B, S = 16, 16, 4, 9
LOSS_WEIGHTS = {"aux_loss": 3.0, "seq_aux_loss": 5.0}
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2}
SIGMOID = {"moe_router_score_function": "sigmoid"}
BIASED = SIGMOID | {"moe_router_enable_expert_bias": True}
ROUTERS = {
    "softmax after": {},
    "softmax before": {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 16.0},
    "softmax before, one choice": {"moe_router_pre_softmax": True, "moe_router_topk": 1},
    "groups of logits": GROUPS,
    "groups of one logit": GROUPS | {"moe_router_topk": 3},
    "groups of probabilities": GROUPS | {"moe_router_pre_softmax": True},
    "sigmoid": SIGMOID,
    "sigmoid, one choice": SIGMOID | {"moe_router_topk": 1},
    "deepseek": BIASED | GROUPS | {"moe_router_topk_scaling_factor": 2.5},
    "capacity": {"moe_expert_capacity_factor": 0.9},
    "capacity, with a bias": BIASED | {"moe_expert_capacity_factor": 1.1},
    "capacity for all": {"moe_expert_capacity_factor": 5.0},
}


@contextmanager
def megatron_on_the_cpu():
    with (
        warnings.catch_warnings(),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        yield


def megatrons_router(**settings):
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.core.transformer.transformer_config import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=H,
        num_attention_heads=1,
        num_moe_experts=E,
        add_bias_linear=False,
        init_method_std=0.4,
        moe_router_load_balancing_type=list(LOSS_WEIGHTS),
        moe_aux_loss_coeff=list(LOSS_WEIGHTS.values()),
        moe_z_loss_coeff=0.1,
        **{"moe_router_topk": 6} | settings,
    )
    groups = dict.fromkeys(("tp", "cp", "tp_cp", "tp_dp_cp"), distributed.group.WORLD)
    router = TopKRouter(config, ProcessGroupCollection(**groups))
    router.set_layer_number(1)
    if router.expert_bias is not None:
        router.expert_bias.normal_(std=0.2)
    return router


def layer_like(router):
    """The manual's table."""
    config, top_k = router.config, router.topk
    softmax, keep = config.moe_router_score_function == "softmax", config.moe_router_group_topk
    by = "logits" if softmax and not config.moe_router_pre_softmax else "scores"
    layer = MoE(
        *(H, 4, E, top_k),
        score=config.moe_router_score_function,
        renormalize=not config.moe_router_pre_softmax if softmax else top_k > 1,
        scale=config.moe_router_topk_scaling_factor or 1.0,
        groups=Groups(config.moe_router_num_groups, keep, best=top_k // keep, by=by) if keep else None,
        bias_update_rate=config.moe_router_bias_update_rate if config.moe_router_enable_expert_bias else 0.0,
        capacity_factor=config.moe_expert_capacity_factor,
        drop_policy=config.moe_token_drop_policy,
        aux_counts="top_scores",
        sequence_weights="length_squared",
    )
    with torch.no_grad():
        layer.router.weight.copy_(router.weight)
        if router.expert_bias is not None:
            layer.router.bias.copy_(router.expert_bias)
    return layer


def run(router, x, mask=None):
    """Its `forward` needs TransformerEngine for the linear map."""
    return router.routing(x.transpose(0, 1) @ router.weight.T, None if mask is None else ~mask.T)


def batch_first(rows):
    """Megatron's rows go as [S, B]."""
    return rows.view(S, B, E).transpose(0, 1).flatten(0, 1)


def as_map(ids):
    return (ids[:, :, None] == torch.arange(E)).any(1)


def assert_trains_alike(router, mask=None):
    from megatron.core.transformer.moe import moe_utils

    layer, (x, grad) = layer_like(router), torch.randn(2, B, S, H)
    with record_routes(layer) as recording:
        out = layer(x, mask, return_losses=True)
    losses = torch.stack((out.aux_loss, out.sequence_aux_loss, out.z_loss))
    ((out.output * grad).sum() + losses @ torch.tensor([*LOSS_WEIGHTS.values(), 0.1])).backward()

    moe_utils.clear_aux_losses_tracker()
    probs, routed = map(batch_first, run(router, x, mask))
    if mask is not None:  # Megatron routes padding too, and leaves its outputs to be ignored.
        probs, routed = probs * mask.view(-1, 1), routed & mask.view(-1, 1)
    y = layer.experts(x.flatten(0, 1), probs, torch.arange(E).expand(B * S, E)).view_as(x)
    (y * grad).sum().backward()  # The router has attached its losses.
    logged = moe_utils.get_moe_layer_wise_logging_tracker()
    names = "load_balancing_loss", "seq_load_balancing_loss", "z_loss"

    assert_close(as_map(recording.routes[:, 0]), routed)
    assert_close(out.output, y)
    assert_close(losses, torch.cat([logged[name]["values"] for name in names]))
    assert_close(layer.router.weight.grad, router.weight.grad, atol=1e-4, rtol=1e-5)
    if router.expert_bias is not None:
        assert_close(layer.load, router.local_tokens_per_expert.long())


@pytest.mark.parametrize("name", ROUTERS)
@on_ranks(1)
def test_routes_losses_loads_and_gradients(name):
    with megatron_on_the_cpu():
        assert_trains_alike(megatrons_router(**ROUTERS[name]))


@pytest.mark.parametrize("lengths", [(9, 2, 5, 1), (9, 0, 4, 0)])
@on_ranks(1)
def test_losses_with_padding(lengths):
    with megatron_on_the_cpu():
        assert_trains_alike(megatrons_router(**GROUPS), torch.arange(S) < torch.tensor(lengths)[:, None])


@on_ranks(1)
def test_dropping_by_position():
    with megatron_on_the_cpu():
        from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping

        router, x = megatrons_router(), torch.randn(B, S, H)
        layer, (probs, routed) = layer_like(router), run(router, x)
    layer.capacity_factor, layer.drop_policy = 0.9, "position"
    with record_routes(layer) as recording:
        layer(x)
    found = as_map(recording.routes[:, 0])
    # It takes the `topk` of a map of ones, which on a CPU breaks ties in no set order. So earlier ones are made larger.
    ranked = routed * torch.arange(B * S, 0, -1)[:, None]
    assert_close(found, batch_first(apply_router_token_dropping(probs, ranked, 6, 0.9, "position")[1]))
    assert_close(found.sum(0), apply_router_token_dropping(probs, routed, 6, 0.9, "position")[1].sum(0))
    assert found.sum() < routed.sum()


@pytest.mark.parametrize("spread", [1, 300])
@on_ranks(1)
def test_groups_of_logits_where_probabilities_underflow_or_choose_otherwise(spread):
    with megatron_on_the_cpu():
        from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    logits = spread * torch.randn(500, E)
    probs, routed = topk_routing_with_score_function(logits, 3, num_groups=4, group_topk=1)
    weights, ids = route(logits, 3, groups=Groups(4, 1, best=3, by="logits"))
    assert_close(as_map(ids), routed)
    assert_close(weights, probs.gather(1, ids.long()))
    assert not torch.equal(as_map(route(logits, 3, groups=Groups(4, 1, best=3)).ids), routed)
