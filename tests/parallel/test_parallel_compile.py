"""Sharded layers as whole graphs, with the router's real choices."""

import pytest
import torch
from parallel_checks import PLANS, S, assert_trains_alike, make_layer, sharded_copy
from rank_pools import on_ranks
from torch.testing import assert_close

from moe_hal.parallel import AllToAll


def compiled(layer, backend, **options):
    torch.compiler.reset()
    return torch.compile(layer, backend=backend, fullgraph=True, **options)


@on_ranks(2)
def test_all_to_all_under_inductor_serves_every_routing_with_one_graph():
    plain = make_layer(5, score="sigmoid", router_bias=True)
    sharded = sharded_copy(plain, "all_to_all")
    call = compiled(sharded, "inductor")
    assert_trains_alike(plain, sharded, (3, 3), call=call)
    with torch.compiler.set_stance("fail_on_recompile"):
        # The router's own uneven choices, then every token to rank 0, then every token to rank 1.
        for bias in ([0, 0, 0, 0, 0], [9, 9, 0, 0, 0], [0, 0, 0, 9, 9]):
            for layer in (plain, sharded):
                layer.router.bias.copy_(torch.tensor(bias))
            assert_trains_alike(plain, sharded, (3, 3), call=call)


@pytest.mark.parametrize("plan", ["experts", "width"])
@on_ranks(2)
def test_all_reduce_under_inductor_serves_quantised_and_float_experts(plan):
    plain = torch.nn.Sequential(*(make_layer(5, hidden=32, width=96) for _ in range(2))).eval()
    plain[0].experts.quantize("int4")
    call = compiled(sharded_copy(plain, plan), "inductor")
    with torch.no_grad():
        for x in torch.randn(3, 7, 32):
            assert_close(call(x), plain(x))


@pytest.mark.parametrize("plan", PLANS)
@on_ranks(2)
def test_one_training_graph_serves_any_token_count(plan):
    plain = make_layer(5, expert_bias=True, bias_update_rate=0.01)
    sharded = sharded_copy(plain, plan)
    call = compiled(sharded, "aot_eager", dynamic=True)
    assert_trains_alike(plain, sharded, (4, 6), call=call, masked=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(plain, sharded, (7, 2), call=call, masked=True)


@on_ranks(2)
def test_a_rank_with_no_tokens_and_no_experts_compiles():
    plain = make_layer(1, 1, renormalize=True)
    sharded = sharded_copy(plain, "all_to_all")
    assert_trains_alike(plain, sharded, (2, 0), call=compiled(sharded, "inductor"))


@on_ranks(2)
def test_static_mode_compiles_with_no_size_left_to_run_time():
    graphs, plain = [], make_layer(6, balanced=True)
    sharded = sharded_copy(plain, AllToAll(2 * S))
    call = compiled(sharded, lambda graph, _: graphs.append(graph) or graph)
    assert_trains_alike(plain, sharded, (2, 2), call=call)
    values = [node.meta.get("example_value") for node in graphs[0].graph.nodes]
    assert values
    assert not any(isinstance(value, torch.SymInt) for value in values)
