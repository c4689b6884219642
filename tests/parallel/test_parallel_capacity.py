"""Sharded layers with a capacity. Under `AllToAll` it applies to each rank's own tokens."""

import pytest
import torch
from parallel_checks import H, S, assert_trains_alike, make_layer, sharded_copy, whole
from rank_pools import on_ranks
from torch import distributed
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from moe_hal import record_routes, replay_routes
from moe_hal.parallel import AllToAll, sum_gradients

STATIC = AllToAll(static_tokens=4 * S)


class NoReads(TorchFunctionMode):
    """Fails on whatever would wait for a device. It does not see inside an op, where a kernel runs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "item", "numpy", "nonzero", "__bool__", "__int__", "__index__")
        return function(*args, **kwargs or {})


def assert_drops_alike(plain, sharded, sequences, call=None):
    """One process is given each rank's batch in turn."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    batches = [(torch.randn(n, S, H, requires_grad=True), torch.rand(n, S) < 0.9) for n in sequences[:size]]
    for layer in (plain, sharded):
        layer.zero_grad()
        layer.dropped.zero_()
    expected = [plain(*batch) for batch in batches]
    sum(y.square().sum() for y in expected).backward()
    x = batches[rank][0].detach().requires_grad_()
    y = (sharded if call is None else call)(x, batches[rank][1])
    y.square().sum().backward()
    sum_gradients(sharded)

    assert_close((y, x.grad), (expected[rank], batches[rank][0].grad))
    assert_close([whole(each.grad) for each in sharded.parameters()], [each.grad for each in plain.parameters()])
    distributed.all_reduce(sharded.dropped)
    assert plain.dropped.any()
    assert_close(sharded.dropped, plain.dropped)


@pytest.mark.parametrize("plan", [AllToAll(), STATIC], ids=["measured", "static"])
@pytest.mark.parametrize(("experts", "policy"), [(8, "probs"), (5, "position")])
@on_ranks(2, 4)
def test_all_to_all_equals_one_process_on_each_ranks_batch(plan, experts, policy):
    plain = make_layer(experts, capacity_factor=0.5, drop_policy=policy, expert_bias=True, router_bias=True)
    sharded = sharded_copy(plain, plan)
    assert_drops_alike(plain, sharded, (4, 4, 4, 4))
    for layer in (plain, sharded):
        layer.router.bias[:2] = 9  # Rank 0's experts are full.
    assert_drops_alike(plain, sharded, (4, 0, 1, 3))


@pytest.mark.parametrize("plan", ["experts", "width"])
@on_ranks(2)
def test_all_reduce_equals_one_process(plan):
    plain = make_layer(capacity_factor=0.5)
    assert_trains_alike(plain, sharded_copy(plain, plan), masked=True)


@on_ranks(2)
def test_megatrons_losses_are_shares_of_one_processs():
    plain = make_layer(capacity_factor=4, router_bias=True, aux_counts="top_scores", sequence_weights="length_squared")
    assert_trains_alike(plain, sharded_copy(plain, STATIC), masked=True)


@on_ranks(2)
def test_static_tokens_reads_nothing_on_the_host():
    plain, x = make_layer(capacity_factor=0.5), torch.randn(2, 4, S, H)[distributed.get_rank()]
    static, measured = sharded_copy(plain, STATIC), sharded_copy(plain, "all_to_all")
    with NoReads():
        static(x, return_losses=True).output.sum().backward()
    with pytest.raises(AssertionError), NoReads():
        measured(x)


@on_ranks(2)
def test_static_tokens_compiles_to_one_graph_of_fixed_shapes():
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    plain, graphs = make_layer(capacity_factor=0.5), []
    sharded = sharded_copy(plain, STATIC)
    call = torch.compile(sharded, backend=backend, fullgraph=True)
    for _ in range(2):
        assert_drops_alike(plain, sharded, (4, 4), call)
    (graph,) = graphs
    assert not any(node.meta.get("unbacked_bindings") for node in graph.graph.nodes)


@on_ranks(2)
def test_static_tokens_replays_drops_over_quantised_experts():
    plain = make_layer(hidden=32, width=32, capacity_factor=0.5, router_bias=True)
    plain.experts.quantize("int4")
    x, sharded = torch.randn(2, 4, S, 32)[distributed.get_rank()], sharded_copy(plain, STATIC)
    with record_routes(sharded) as recording:
        sharded(x)
    sharded.router.bias[:2] = 9
    with replay_routes(sharded, recording.routes):
        assert_close(sharded(x), plain(x))


@on_ranks(2)
def test_static_tokens_refuses_what_it_has_no_room_for():
    layer, x = sharded_copy(make_layer(capacity_factor=0.5), STATIC), torch.randn(4 * S, H)
    with pytest.raises(ValueError, match="this call has 24 tokens"):
        layer(x.repeat(2, 1))
    with pytest.raises(RuntimeError, match="exceed the capacity"):
        layer(x, ids=torch.tensor([0, 1]).expand(4 * S, 2))
    balanced = sharded_copy(make_layer(balanced=True), STATIC)
    balanced.capacity_factor = 0.5
    with pytest.raises(RuntimeError, match="before shard_experts"):
        balanced(x)
    with pytest.raises(ValueError, match="capacity_factor"):
        sharded_copy(make_layer(capacity_factor=1 + distributed.get_rank()), STATIC)
