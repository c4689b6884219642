"""However a program orders backward, `sum_gradients` and its optimiser, a step is right or is refused."""

import copy
import random

import pytest
import torch
from parallel_checks import PLANS, H, batch_place, make_layer, refused, sharded_copy, whole, whole_state
from rank_pools import on_ranks, world_mesh
from torch import distributed, nn
from torch.testing import assert_close

from moe_hal.parallel import clip_grad_norm_, parameter_groups, shard_experts, sum_gradients

each_plan = pytest.mark.parametrize("plan", PLANS)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer, self.rare = nn.Linear(H, H), make_layer(num_shared_experts=1), nn.Linear(H, H)

    def forward(self, x, rare=False):
        y = self.layer(self.first(x))
        return (self.rare(y) if rare else y).square().mean()


def backward_on_both(plain, sharded, rare_part=None, call=None):
    parts, part = batch_place(sharded.layer)
    x = torch.randn(parts, 5, H)
    sum(plain(x[index], index == rare_part) for index in range(parts)).backward()
    (sharded if call is None else call)(x[part], part == rare_part).backward()


def assert_same_gradients(plain, sharded):
    for name, expected in plain.named_parameters():
        found = sharded.get_parameter(name)
        assert (found.grad is None) == (expected.grad is None), name
        if found.grad is not None:
            assert_close(whole(found.grad).view_as(expected), expected.grad)


@pytest.mark.parametrize(("plan", "copies"), [("all_to_all", 1), *((plan, 2) for plan in PLANS)])
@on_ranks(4)
def test_any_order_of_backward_summing_zeroing_and_stepping_equals_one_process(plan, copies):
    plain, draw = Model(), random.Random(0)
    sharded = sharded_copy(plain, plan, world_mesh(copies))
    optimizers = [torch.optim.SGD(parameter_groups(model), 0.1) for model in (plain, sharded)]
    for action in draw.choices(
        ["backward", "sum", "zero", "none", "step", "halve", "move"], [5, 4, 1, 1, 1, 1, 1], k=70
    ):
        if action == "backward":
            backward_on_both(plain, sharded, draw.choice([None, 0, 1]))
        if action in ("sum", "step"):
            sum_gradients(sharded)
            assert_same_gradients(plain, sharded)
        for model, optimizer in zip((plain, sharded), optimizers, strict=True):
            if action in ("zero", "none"):
                optimizer.zero_grad(set_to_none=action == "none")
            elif action == "step":
                optimizer.step()
            elif action == "move":
                model.to("cpu")
            elif action == "halve":
                for parameter in model.parameters():
                    parameter.grad = None if parameter.grad is None else parameter.grad / 2
    assert_close(whole_state(sharded), dict(plain.state_dict()))


@on_ranks(2)
def test_a_compiled_model_may_be_summed_after_each_micro_batch():
    plain = Model()
    sharded = sharded_copy(plain, "all_to_all")
    torch.compiler.reset()
    call = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        backward_on_both(plain, sharded, call=call)
        sum_gradients(sharded)
        assert_same_gradients(plain, sharded)


@on_ranks(2)
def test_gradients_that_are_set_by_hand_are_summed_in_every_step():
    layer = sharded_copy(make_layer(), "all_to_all")
    for step in range(1, 4):
        layer.router.weight.grad = torch.full((8, H), step * (1.0 + distributed.get_rank()))
        sum_gradients(layer)
        assert_close(layer.router.weight.grad, torch.full((8, H), step * 3.0))


@pytest.mark.parametrize(("plan", "copies"), [("all_to_all", 1), ("width", 2)])
@pytest.mark.parametrize("copied", [False, True])
@on_ranks(4)
def test_a_step_or_a_clip_on_unsummed_gradients_is_refused_until_they_are_summed(plan, copies, copied):
    plain = Model()
    sharded = sharded_copy(plain, plan, world_mesh(copies))
    sharded = copy.deepcopy(sharded) if copied else sharded
    optimizer, outer = (torch.optim.AdamW(parameter_groups(part)) for part in (sharded, sharded.first))
    for _ in range(2):  # Never summed, and then summed before the last backward.
        backward_on_both(plain, sharded)
        for call in (optimizer.step, outer.step, lambda: clip_grad_norm_(sharded, 1e-3)):
            with refused(sharded, RuntimeError, "only one rank's part; call .*sum_gradients"):
                call()
        sum_gradients(sharded)
        assert_same_gradients(plain, sharded)
    with refused(sharded, RuntimeError, "only one rank's part"):
        optimizer.step(lambda: backward_on_both(plain, sharded))
    optimizer.step(closure=lambda: sum_gradients(sharded))
    assert optimizer.state[sharded.first.weight]["step"] == 1


@pytest.mark.parametrize("plan", ["experts", "width"])
@on_ranks(2)
def test_ranks_with_the_same_tokens_need_no_sum(plan):
    plain = Model()
    sharded = sharded_copy(plain, plan)
    backward_on_both(plain, sharded)
    for model in (plain, sharded):
        torch.optim.SGD(parameter_groups(model), 0.1).step()
    assert_close(whole_state(sharded), dict(plain.state_dict()))


@each_plan
@pytest.mark.parametrize("quantized_between", [False, True])
@on_ranks(2)
def test_an_optimiser_made_before_sharding_refuses_to_step(plan, quantized_between):
    layer, floats = make_layer(hidden=32, width=64), make_layer(hidden=32, width=64)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    if quantized_between:
        layer.experts.quantize("int4")
    shard_experts(layer, world_mesh(), PLANS[plan]).load_state_dict(floats.state_dict())
    layer(torch.randn(5, 32)).sum().backward()
    sum_gradients(layer)
    with refused(layer, RuntimeError, "made before the experts' w13 was replaced"):
        optimizer.step()


@on_ranks(2)
def test_a_pass_that_adds_nothing_after_the_sum_asks_every_rank_for_another():
    plain = Model()
    sharded = sharded_copy(plain, "all_to_all")
    optimizer = torch.optim.SGD(parameter_groups(sharded), 0.1)
    backward_on_both(plain, sharded)
    sum_gradients(sharded)
    torch.autograd.grad(sharded(torch.randn(2, H)), sharded.layer.router.weight)
    with pytest.raises(RuntimeError, match="only one rank's part"):
        optimizer.step()
    sum_gradients(sharded)
    assert_same_gradients(plain, sharded)
    optimizer.step()


@on_ranks(2)
def test_all_refuse_to_shard_when_one_has_gradients():
    model = Model()
    if distributed.get_rank():
        model(torch.randn(5, H)).backward()
    with refused(model, ValueError, "on rank 1, first.weight has a gradient from before sharding"):
        shard_experts(model, world_mesh(), PLANS["all_to_all"])
    model.zero_grad(set_to_none=False)
    assert shard_experts(model, world_mesh(), PLANS["all_to_all"]).layer.experts.ranks.size == 2


@on_ranks(2)
def test_ranks_that_drew_different_weights_after_sharding_are_refused_before_the_first_step():
    layer = shard_experts(make_layer().to("meta"), world_mesh(), PLANS["all_to_all"]).to_empty(device="cpu")
    torch.manual_seed(distributed.get_rank())
    layer.router.reset_parameters()
    layer.experts.reset_parameters()
    layer(torch.randn(5, H)).sum().backward()
    with pytest.raises(ValueError, match=r"disagree on the values of router\.weight"):
        sum_gradients(layer)


@on_ranks(2)
def test_a_head_that_trains_beside_a_sharded_model_must_be_summed_too():
    layer, head = sharded_copy(make_layer(), "all_to_all"), nn.Linear(H, 1)
    both = nn.Sequential(layer, head)
    optimizer = torch.optim.SGD(parameter_groups(both), 0.1)
    both(torch.randn(2, 5, H)[distributed.get_rank()]).sum().backward()
    sum_gradients(layer)
    with refused(both, RuntimeError, "outside the sharded model, is only one rank's part"):
        optimizer.step()
    sum_gradients(both)
    optimizer.step()
    assert head.bias.grad == 10
