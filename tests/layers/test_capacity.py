"""A layer with a capacity: what it drops, counts, records and replays."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
from adapters import adapted, gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from moe_hal import MoE, rebalance, record_routes, replay_routes

H, E, K, B, S = 32, 4, 2, 3, 5
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]).bool()
each_policy = pytest.mark.parametrize("policy", ["probs", "position"])


def make_layer(capacity_factor=0.6, **options):
    return MoE(H, 32, E, K, capacity_factor=capacity_factor, **options)


def recorded(model, x, *arguments, **options):
    with record_routes(model) as recording:
        y = model(x, *arguments, **options)
    return y, recording.routes


def by_definition(layer, x, mask):
    """The output and the marked ids, with each expert's queue served one route at a time."""
    tokens = torch.where(mask[..., None], x, 0).flatten(0, 1)
    _, weights, ids = layer.router(tokens, mask.flatten())
    queue = [(b * S + s, k) for s in range(S) for b in range(B) for k in range(K) if mask[b, s]]
    if layer.drop_policy == "probs":
        queue.sort(key=lambda route: -weights[route].item())
    room, marked = [math.ceil(B * S * K / E * layer.capacity_factor)] * E, ids.clone()
    for route in queue:
        room[ids[route]] -= 1
        if room[ids[route]] < 0:
            marked[route] = -2 - ids[route]
    y = layer.experts(tokens, weights * (marked >= 0), ids)
    if layer.shared is not None:
        y = y + layer.shared(tokens, torch.ones(B * S, 1), mask.view(-1, 1).int() - 1)
    return y.view_as(x), marked


def step(model, call, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = call(x)
    y.square().sum().backward()
    return y, x.grad, gradients(model)


@each_policy
@pytest.mark.parametrize("mask", [torch.ones_like(MASK), MASK], ids=["full", "padded"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_shared_experts": 1, "expert_bias": True}, {"activation": torch.tanh}, {"device": "reference"}],
    ids=["plain", "shared", "callable", "reference"],
)
def test_it_follows_its_definition(policy, mask, options):
    layer, x = make_layer(0.25, drop_policy=policy, **options), torch.randn(B, S, H)
    x[~mask] = torch.nan
    expected, marked = by_definition(layer, x, mask)
    assert (marked < -1).all(1).any(), "one token should lose every route"
    assert recorded(layer, x, mask)[1][:, 0].tolist() == marked.tolist()
    with torch.no_grad():
        assert_close(layer.eval()(x, mask), expected)
    assert_close(step(layer, partial(layer, mask=mask), x), step(layer, lambda x: by_definition(layer, x, mask)[0], x))


@pytest.mark.parametrize("format", [None, "int4"])
def test_adapters_over_float_and_quantised_experts(format):
    layer, x = make_layer(), torch.randn(B, S, H)
    if format:
        layer.experts.quantize(format)
    model = adapted(nn.Sequential(layer), ["w13", "w2"])
    assert_close(step(model, partial(layer, mask=MASK), x), step(model, lambda x: by_definition(layer, x, MASK)[0], x))
    assert layer.dropped.any()
    assert (layer.load + layer.dropped).sum() == K * MASK.sum()


def test_equal_weights_are_kept_by_position():
    layer = MoE(H, 8, 1, 1, renormalize=True, capacity_factor=0.5)
    assert recorded(layer, torch.randn(2, 3, H))[1].view(2, 3).tolist() == [[0, 0, -2], [0, -2, -2]]


def test_a_nan_is_not_dropped_from_sight():
    x = torch.randn(40, H)
    x[-1] = torch.nan
    assert make_layer(0.1)(x).isnan().any(1).tolist() == [False] * 39 + [True]


@pytest.mark.parametrize("factor", [E / K, math.inf])
@pytest.mark.parametrize("shape", [(B, S, H), (H,), (0, H), (2, 0, H), (2, 1, 3, H)])
def test_with_room_for_all_it_is_the_plain_layer(factor, shape):
    layer, x = make_layer(None), torch.randn(shape)
    expected = layer(x, return_losses=True)
    layer.capacity_factor = factor
    assert_close(layer(x, return_losses=True), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_losses_see_the_demand_and_loads_what_was_served(reentrant):
    layer, x = make_layer(), torch.randn(B, S, H, requires_grad=True)
    unlimited = copy.deepcopy(layer)
    unlimited.capacity_factor = None
    demand, call = unlimited(x, MASK, return_losses=True), partial(layer, mask=MASK, return_losses=True)
    y, *losses, served = call(x) if reentrant is None else checkpoint(call, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_close(losses, list(demand[1:4]))
    assert served.tolist() == layer.load.tolist() == demand.tokens_per_expert.clamp(max=5).tolist()
    assert layer.dropped.any()
    assert_close(layer.dropped, demand.tokens_per_expert - served)
    rebalance(layer)
    assert not layer.dropped.any()


@each_policy
@pytest.mark.parametrize("reentrant", [False, True])
def test_drops_replay_after_the_router_has_moved(policy, reentrant):
    layer, x = make_layer(0.4, drop_policy=policy), torch.randn(B, S, H)
    routes, expected = recorded(layer, x)[1], step(layer, layer, x)
    layer.router._buffers["bias"] = torch.tensor([0, 9.0, 0, 9])  # It changes the choice, and no weight.
    with replay_routes(layer, routes):
        assert_close(step(layer, partial(checkpoint, layer, use_reentrant=reentrant), x), expected)
        assert torch.equal(recorded(layer, x)[1], routes)
    assert_close(layer(x, ids=routes.view(B, S, K)), expected[0])
    assert layer.dropped.sum() == 2 * (routes < -1).sum()


def test_decoded_routes_replay_in_one_batch_that_has_less_room():
    layer, x = make_layer(0.1), torch.randn(B, S, H)
    with record_routes(layer, decoding=True) as recording:
        expected = torch.cat([layer(each) for each in x.split(1, dim=1)], dim=1)
    assert (recording.routes >= 0).sum() > E
    with replay_routes(layer, recording.routes):
        assert_close(layer(x), expected)


def test_tokens_routed_afresh_get_the_room_that_replayed_ones_leave():
    layer = MoE(H, 8, 1, 1, renormalize=True, capacity_factor=0.5)
    ids = torch.tensor([[-1], [-1], [-2], [0], [0], [0]])
    mask = torch.tensor([1, 1, 1, 1, 1, 0])
    assert recorded(layer, torch.randn(6, H), mask, ids=ids)[1].flatten().tolist() == [0, -2, -2, 0, 0, -1]


@pytest.mark.parametrize(("experts", "dtype"), [(127, torch.int8), (128, torch.int16)])
def test_the_last_experts_mark_fits_the_recording(experts, dtype):
    layer, x = MoE(2, 2, experts, 1, renormalize=False, router_bias=True, capacity_factor=1), torch.randn(2, 2)
    layer.router.bias[-1] = 9
    y, routes = recorded(layer, x)
    assert (routes.dtype, sorted(routes.flatten().tolist())) == (dtype, [-1 - experts, experts - 1])
    with replay_routes(layer, routes):
        assert_close(layer(x), y)


def test_only_a_layer_with_a_capacity_takes_a_mark():
    model, x = nn.Sequential(make_layer(), make_layer(None)), torch.randn(B, S, H)
    y, routes = recorded(model, x)
    with replay_routes(model, routes):
        assert_close(model(x), y)
    with replay_routes(model, routes[:, [1, 1]].to(torch.uint8)):
        assert torch.equal(recorded(model, x)[1], routes[:, [1, 1]])
    for bad in (routes.flip(1), torch.where(routes < -1, -2 - E, routes)):
        with pytest.raises(ValueError, match="an id must be in"), replay_routes(model, bad):
            pass
    with pytest.raises(ValueError, match="an id must be in"):
        model[0](x, ids=torch.full((B, S, K), -2 - E))


def test_one_graph_serves_every_routing_and_token_count():
    torch.compiler.reset()
    layer = make_layer()
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, shape in (("default", (B, S)), ("fail_on_recompile", (6, 7))):
        x, mask = torch.randn(*shape, H), torch.rand(shape) < 0.8
        with torch.compiler.set_stance(stance):
            assert_close(step(layer, partial(compiled, mask=mask), x), step(eager, partial(eager, mask=mask), x))
    assert layer.dropped.any()
    assert_close((layer.load, layer.dropped), (eager.load, eager.dropped))


def test_an_exported_program_works_out_the_capacity_for_each_call():
    layer, x, file = make_layer(), torch.randn(B, 11, H), io.BytesIO()
    shapes = ({1: torch.export.Dim("length")},)
    torch.export.save(torch.export.export(layer, (torch.randn(B, S, H),), dynamic_shapes=shapes), file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), layer(x))


def test_a_layer_from_the_meta_device_starts_its_count_at_zero():
    assert make_layer(device="meta").to_empty(device="cpu").dropped.tolist() == [0] * E


def test_a_layer_that_was_pickled_without_these_options_trains():
    layer, x = make_layer(None), torch.randn(B, S, H)
    expected = layer(x, return_losses=True)
    for name in ("capacity_factor", "drop_policy", "aux_counts", "sequence_weights"):
        delattr(layer, name)
    del layer.router._dropped
    layer = pickle.loads(pickle.dumps(layer))
    assert_close(layer(x, return_losses=True), expected)
    rebalance(layer)
    assert layer.dropped.tolist() == [0] * E


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        *(("capacity_factor", value, ValueError) for value in (0, -1.0, math.nan)),
        *(("capacity_factor", value, TypeError) for value in ("1", True, torch.tensor(1.0))),
        *((option, "first", ValueError) for option in ("drop_policy", "aux_counts", "sequence_weights")),
    ],
)
def test_a_bad_option_is_named(option, value, error):
    with pytest.raises(error, match=option):
        make_layer(**{option: value})
    layer = make_layer()
    setattr(layer, option, value)
    with pytest.raises(error, match=option):
        layer(torch.randn(B, H), return_losses=True)
