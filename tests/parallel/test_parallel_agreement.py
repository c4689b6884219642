"""Ranks that differ in their weights, their tokens or their order of calls all hear of it."""

import pytest
import torch
from parallel_checks import PLANS, H, make_layer, refused, sharded_copy
from rank_pools import on_ranks, world_mesh
from torch import distributed, nn
from torch.testing import assert_close

from moe_hal.parallel import shard_experts

each_split = pytest.mark.parametrize("plan", ["experts", "width"])


@pytest.mark.parametrize("format", [None, "int4"])
@on_ranks(2)
def test_one_different_value_anywhere_in_the_model_is_refused(format):
    layer = make_layer(hidden=32, width=64, expert_bias=True, router_bias=True, num_shared_experts=1)
    model = nn.Sequential(nn.Linear(32, 32), layer)
    if format:
        layer.experts.quantize(format)
    for key, tensor in model.state_dict().items():
        if not key.endswith("layout"):
            values, old = tensor.view(-1), tensor.clone()
            values[1] += distributed.get_rank()
            with refused(model, ValueError, f"disagree on the values of {key}"):
                shard_experts(model, world_mesh(), PLANS["all_to_all"])
            tensor.copy_(old)


@each_split
@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_all_reduce_refuses_different_tokens_in_any_call(plan, compiled):
    plain, x, rank = make_layer(), torch.randn(300, H), distributed.get_rank()
    call = sharded_copy(plain, plan)
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    one_differs = x.clone()
    one_differs[157, 3] += 0.1
    for other, message in [
        (torch.randn(300, H), "different tokens"),
        (one_differs, "different tokens"),
        (x.flip(0), "different tokens"),
        (x[:7].clone(), r"\[300, 7\] tokens"),
    ]:
        with pytest.raises(RuntimeError, match=f"{message}, but AllReduce needs the same input"):
            call(other if rank else x)
        assert_close(call(x), plain(x))


@each_split
@on_ranks(2)
def test_all_reduce_refuses_other_differences_between_calls(plan):
    layer, x, rank = sharded_copy(make_layer(), plan), torch.randn(6, H), distributed.get_rank()
    for call, message in [
        (lambda: layer(x[: 6 * rank]), r"\[0, 6\] tokens"),
        (lambda: layer(x, torch.arange(6) != rank), "different tokens"),
        (lambda: layer(x, ids=torch.tensor([rank, 5]).expand(6, 2)), "route their tokens differently"),
        (lambda: layer(x.clone().requires_grad_(bool(rank))), "requires_grad"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@each_split
@on_ranks(2)
def test_rounding_and_what_padding_holds_are_no_difference(plan):
    plain, x, mask = make_layer(), torch.randn(6, H), torch.arange(6) > 0
    mine = x * (1 + 2e-7 * distributed.get_rank())
    mine[0] = torch.nan if distributed.get_rank() else 3
    with torch.no_grad():
        assert_close(sharded_copy(plain, plan)(mine, mask), plain(x, mask))


@on_ranks(2)
def test_a_later_layer_checks_until_one_call_has_passed():
    plain, x = nn.Sequential(make_layer(), make_layer()), torch.randn(2, 6, H)
    layer = sharded_copy(plain, "experts")[1]
    with torch.inference_mode():
        for _ in range(2):
            with pytest.raises(RuntimeError, match="different tokens"):
                layer(x[distributed.get_rank()])
        assert_close(layer(x), plain[1](x))
        with torch.profiler.profile() as profile:
            layer(x)
    assert [event.name for event in profile.events() if event.name.startswith("c10d::")] == ["c10d::allreduce_"]


@pytest.mark.parametrize("plan", PLANS)
@on_ranks(2)
def test_ranks_that_call_different_layers_are_refused(plan):
    model = sharded_copy(nn.Sequential(make_layer(), make_layer()), plan)
    with pytest.raises(RuntimeError, match="calling different layers"):
        model[distributed.get_rank()](torch.randn(6, H))


@on_ranks(2)
def test_sharded_experts_keep_quantize_activations_and_the_ranks_must_agree_on_it():
    plain, x = make_layer(hidden=32, width=256, device="reference"), torch.randn(6, 32)
    plain.experts.quantize("int4")
    plain.quantize_activations = distributed.get_rank() == 1
    with refused(plain, ValueError, "disagree on the layer's quantize_activations"):
        shard_experts(plain, world_mesh(), PLANS["experts"])
    for plan in PLANS:
        plain.quantize_activations = True
        sharded = sharded_copy(plain, plan)
        assert_close(sharded(x), plain(x))
        plain.quantize_activations = sharded.quantize_activations = False
        assert_close(sharded(x), plain(x))
