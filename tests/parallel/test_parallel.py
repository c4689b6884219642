"""Sharded layers against one process: outputs, gradients, losses and training steps."""

import copy
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
from parallel_checks import PLANS, H, S, assert_trains_alike, batch_place, make_layer, sharded_copy, whole_state
from rank_pools import Pool, on_ranks, world_mesh
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_hal import Activation, Groups, MoE, MoEOutput, record_routes, replay_routes
from moe_hal.parallel import AllReduce, AllToAll, clip_grad_norm_, parameter_groups, shard_experts, sum_gradients

each_plan = pytest.mark.parametrize("plan", PLANS)
LAYERS = {
    "plain": {},
    "deepseek": {"score": "sigmoid", "groups": Groups(4, 2), "scale": 2.5, "bias_update_rate": 0.01, "top_k": 3}
    | {"num_shared_experts": 1},
    "gpt_oss": {"activation": Activation("gpt_oss", 1.5, interleaved=True), "expert_bias": True},
    "ungated": {"activation": "relu2", "expert_bias": True, "top_k": 1, "renormalize": True},
    # On 4 ranks they are held as 2, 2, 1 and 0.
    "five experts": {"experts": 5, "top_k": 5, "expert_bias": True},
    "one expert": {"experts": 1, "top_k": 1, "renormalize": True},
    "reference": {"device": "reference"},
}


class Collectives(TorchDispatchMode):
    """Notes the bytes that this rank hands to each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.name().startswith("_c10d_functional::all_"):
            self.sizes.append(arguments[0].nbytes)
        return op(*arguments, **options or {})


@each_plan
@pytest.mark.parametrize("kind", LAYERS)
@on_ranks(2, 4)
def test_outputs_gradients_and_losses_equal_one_process(plan, kind):
    plain = make_layer(**LAYERS[kind])
    sharded = sharded_copy(plain, plan)
    assert_trains_alike(plain, sharded)
    assert_trains_alike(plain, sharded, masked=True)


@pytest.mark.parametrize("plan", ["all_to_all", "experts"])
@on_ranks(2, 4)
def test_a_callable_activation(plan):
    plain = make_layer(experts=5, activation=nn.Mish(), expert_bias=True)
    assert_trains_alike(plain, sharded_copy(plain, plan), masked=True)


@on_ranks(2)
def test_a_callable_activation_that_cannot_be_sharded():
    with pytest.raises(ValueError, match="needs whole rows"):
        sharded_copy(make_layer(activation=nn.Mish()), "width")
    with pytest.raises(ValueError, match="activation with parameters"):
        sharded_copy(make_layer(activation=nn.PReLU()), "experts")


@each_plan
@on_ranks(4)
def test_two_copies_of_the_experts_train_as_one(plan):
    plain = make_layer(**LAYERS["deepseek"], expert_bias=True)
    assert_trains_alike(plain, sharded_copy(plain, plan, world_mesh(copies=2)), masked=True)


@each_plan
@pytest.mark.parametrize("sequences", [(3, 2, 1, 1), (3, 0, 0, 2), (0, 2, 1, 0), (0, 0, 0, 0)], ids=str)
@on_ranks(2, 4)
def test_idle_ranks_and_ranks_with_no_tokens_finish(plan, sequences):
    plain = make_layer(expert_bias=True)
    sharded = sharded_copy(plain, plan)
    assert_trains_alike(plain, sharded, sequences, ids=[0, 1])
    assert not sharded.experts.w2.grad.full_tensor()[2:].any()


@each_plan
@on_ranks(2)
def test_a_token_may_name_an_expert_twice_or_none(plan):
    plain = make_layer(top_k=3)
    assert_trains_alike(plain, sharded_copy(plain, plan), ids=[6, -1, 6])


@each_plan
@pytest.mark.parametrize(("shared", "expected"), [(0, 1.8276), (1, 2.5587)])
@on_ranks(2, 4)
def test_the_scale_and_the_shared_expert_count_once(plan, shared, expected):
    layer, eye = MoE(128, 128, 4, 1, renormalize=True, scale=2.5, num_shared_experts=shared), torch.eye(128)
    nn.init.zeros_(layer.router.weight)
    for experts in filter(None, (layer.experts, layer.shared)):
        factors = torch.arange(1, experts.num_experts + 1)[:, None, None]
        experts.set_weights(eye.repeat(experts.num_experts, 2, 1), factors * eye)
    for candidate in (layer, sharded_copy(layer, plan)):
        assert_close(candidate(torch.ones(3, 128)), torch.full((3, 128), expected), atol=1e-4, rtol=0)


@each_plan
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing(plan, reentrant):
    plain = make_layer(bias_update_rate=0.01)
    sharded = sharded_copy(plain, plan)

    def call(x, **options):
        return MoEOutput(*checkpoint(lambda x: sharded(x, **options), x, use_reentrant=reentrant))

    assert_trains_alike(plain, sharded, call=call)


@each_plan
@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2)
def test_bf16_is_as_close_as_its_rounding_allows(plan, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    plain, x = make_layer(expert_bias=True), torch.randn(20, H, dtype=dtype, requires_grad=True)
    results = []
    for layer in (sharded_copy(plain, plan).to(dtype), plain.to(dtype)):
        with torch.autocast("cpu", enabled=autocast):
            y = layer(x)
        results.append((y, *torch.autograd.grad(y.sum(), x)))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, rtol=0, atol=2**-6 * expected.abs().max().item())


@each_plan
@on_ranks(2)
def test_frozen_experts_stay_frozen_and_routes_replay(plan):
    plain, x = make_layer(), torch.randn(2, S, H)
    plain.experts.requires_grad_(False)
    sharded = sharded_copy(plain, plan)
    assert not any(parameter.requires_grad for parameter in sharded.experts.parameters())
    with torch.inference_mode(), record_routes(sharded) as recording:
        assert_close(sharded(x), plain(x))
    with replay_routes(sharded, recording.routes), replay_routes(plain, recording.routes):
        assert_close(sharded(-x), plain(-x))


@each_plan
@on_ranks(2, 4)
def test_clipped_steps_of_a_foreach_optimiser_equal_one_process(plan):
    plain = nn.Sequential(make_layer(experts=5, expert_bias=True), nn.Linear(H, H), make_layer())
    plain.unused = nn.Parameter(torch.ones(1))
    sharded = sharded_copy(plain, plan)
    parts, part = batch_place(sharded[0])
    optimizers = [torch.optim.SGD(parameter_groups(m), 0.1, momentum=0.9, foreach=True) for m in (plain, sharded)]
    for x in torch.randn(3, parts, 5, H):
        plain(x).square().sum().backward()
        sharded(x[part]).square().sum().backward()
        sum_gradients(sharded)
        assert_close(clip_grad_norm_(sharded, 0.01), nn.utils.clip_grad_norm_(plain.parameters(), 0.01))
        assert sharded.unused.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(whole_state(sharded), dict(plain.state_dict()), rtol=1e-5, atol=1e-7)


@each_plan
@on_ranks(2)
def test_layers_that_share_their_experts_still_do(plan):
    plain = nn.Sequential(make_layer(), make_layer(top_k=3))
    plain[1].experts = plain[0].experts
    sharded = sharded_copy(plain, plan)
    parts, part = batch_place(sharded[0])
    x = torch.randn(parts, 5, H)
    plain(x).sum().backward()
    sharded(x[part]).sum().backward()
    assert sharded[1].experts is sharded[0].experts
    assert_close(sharded[1].experts.w2.grad.full_tensor(), plain[1].experts.w2.grad)


@each_plan
@pytest.mark.parametrize("dropped", ["b13", "b2"])
@on_ranks(2)
def test_experts_may_have_only_one_bias(plan, dropped):
    plain = make_layer(expert_bias=True)
    setattr(plain.experts, dropped, None)
    sharded = sharded_copy(plain, plan)
    assert_trains_alike(plain, sharded)
    assert_close(whole_state(sharded), dict(plain.state_dict()))


@each_plan
@on_ranks(2)
def test_experts_take_another_router_s_narrow_weights_and_ids(plan):
    plain = make_layer(600)
    ids = torch.tensor([[257, 599], [301, -1]], dtype=torch.int16)  # bf16 holds none of the three.
    inputs = (torch.randn(2, H), torch.rand(2, 2).bfloat16(), ids)
    assert_close(sharded_copy(plain, plan).experts(*inputs), plain.experts(*inputs))


@on_ranks(2)
def test_a_token_travels_to_a_rank_once_and_the_host_reads_sizes_once():
    layer, tokens, top_k = sharded_copy(make_layer(top_k=4), "all_to_all"), 10, 4
    ids = torch.tensor([0, 1, 2, 7]).expand(tokens, -1)
    reads = mock.Mock(wraps=torch.Tensor.tolist)
    with mock.patch.object(torch.Tensor, "tolist", lambda tensor: reads(tensor)), Collectives() as seen:
        layer(torch.randn(tokens, H), ids=ids).sum().backward()
    rows = 2 * tokens
    assert seen.sizes[:4] == [2 * 24, rows * H * 4, rows * top_k * 8, rows * H * 4]
    assert reads.call_count == 1


@pytest.mark.parametrize("experts", [6, 12])
@on_ranks(2, 4)
def test_static_mode_equals_one_process_and_reads_no_sizes(experts):
    plain = make_layer(experts, balanced=True)
    sharded = sharded_copy(plain, AllToAll(static_tokens=2 * S))
    assert_trains_alike(plain, sharded, (2, 2, 2, 2))
    with mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError), Collectives() as seen:
        sharded(torch.randn(2 * S, H))
    assert len(seen.sizes) == 3


@on_ranks(2)
def test_static_mode_refuses_input_that_breaks_its_terms():
    with pytest.raises(ValueError, match="balanced=True"):
        sharded_copy(make_layer(), AllToAll(4))
    layer, x = sharded_copy(make_layer(balanced=True), AllToAll(4)), torch.randn(4, H)
    with pytest.raises(ValueError, match="this call has 3 tokens"):
        layer(x[:3])
    for options in ({"mask": torch.ones(4, dtype=torch.bool)}, {"ids": torch.zeros(4, 2, dtype=torch.int32)}):
        with pytest.raises(ValueError, match="no mask and no replayed routes"):
            layer(x, **options)


@pytest.mark.parametrize(
    ("odd", "subject"),
    [
        ({"experts": 4}, "router.weight"),
        ({"width": 12}, "experts.w13"),
        ({"top_k": 3}, "top_k"),
        ({"dtype": torch.bfloat16}, "router.weight"),
        ({"activation": "gelu"}, "activation"),
        ({"seed": 1}, "the values of"),
        ({"plan": "width"}, "the plan"),
    ],
    ids=str,
)
@on_ranks(4)
def test_every_rank_hears_of_one_that_disagrees(odd, subject):
    options = dict(odd) if distributed.get_rank() == 3 else {}
    torch.manual_seed(options.pop("seed", 0))
    plan = options.pop("plan", "experts")
    with pytest.raises(ValueError, match=f"disagree on .*{subject}.* but rank 3 has"):
        sharded_copy(make_layer(**options), plan, world_mesh(copies=2))


@on_ranks(2)
def test_inputs_that_would_leave_a_rank_waiting_in_backward_are_refused():
    layer = sharded_copy(make_layer(), "all_to_all")
    with pytest.raises(RuntimeError, match="differ in dtype, requires_grad or grad mode"):
        layer(torch.randn(3, H, requires_grad=True) if distributed.get_rank() else torch.empty(0, H))


@on_ranks(4)
def test_misuse_is_named():
    mesh, layer = world_mesh(), sharded_copy(make_layer(), "width")
    for error, message, call in [
        (TypeError, "must be a DeviceMesh", lambda: shard_experts(make_layer(), distributed.group.WORLD, AllToAll())),
        (TypeError, "plan must be", lambda: shard_experts(make_layer(), mesh, "width")),
        (ValueError, "split must be", lambda: AllReduce("depth")),
        (ValueError, "no moe_hal.MoE", lambda: shard_experts(nn.Linear(1, 1), mesh, AllToAll())),
        (ValueError, "sharded already", lambda: shard_experts(copy.deepcopy(layer), mesh, AllToAll())),
        (ValueError, "width 3 cannot be cut for 4", lambda: sharded_copy(make_layer(width=3), "width")),
        (ValueError, "before shard_experts", lambda: layer.experts.quantize("fp8")),
        (ValueError, "call shard_experts first", lambda: sum_gradients(make_layer())),
    ]:
        with pytest.raises(error, match=message):
            call()


@on_ranks(2)
def test_a_refusal_shards_nothing():
    narrow, tied, uneven = (
        nn.Sequential(make_layer(balanced=True), make_layer(balanced=True, **options))
        for options in ({"width": 1}, {}, {"top_k": 3})
    )
    tied[1].experts.w2, uneven[1].experts = tied[0].experts.w2, uneven[0].experts
    for model, plan, message in [
        (narrow, AllReduce("width"), "width 1 cannot be cut"),
        (tied, AllToAll(), r"1\.experts\.w2 is tied to 0\.experts\.w2"),
        (uneven, AllToAll(static_tokens=4), "one top_k"),
    ]:
        before = list(model.modules())
        with pytest.raises(ValueError, match=message):
            shard_experts(model, world_mesh(), plan)
        assert list(model.modules()) == before


def lose_rank_1(plan):
    layer = sharded_copy(make_layer(), plan)
    if distributed.get_rank() == 1:
        os._exit(1)
    with pytest.raises(RuntimeError):
        layer(torch.randn(3, H))


@pytest.mark.parametrize("plan", ["all_to_all", "experts"])
def test_when_a_rank_dies_the_other_fails(plan):
    pool = Pool(2, timeout=timedelta(seconds=60))
    try:
        pool.start(lose_rank_1, plan)
        assert pool.pipes[0].poll(120), "the surviving rank hangs"
        assert pool.pipes[0].recv() is None
    finally:
        pool.close()
