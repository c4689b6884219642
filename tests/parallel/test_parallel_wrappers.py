"""Wrappers and orders of wrapping that are refused, and wrappers that are no obstacle."""

import copy

import part_wrappers
import pytest
import torch
from parallel_checks import PLANS, make_layer, refused, sharded_copy
from rank_pools import on_ranks, world_mesh
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from moe_hal.parallel import AllToAll, shard_experts, sum_gradients

TOO_LATE = "(DDP|FSDP) holds this model or a part of it already; call shard_experts first"


def ddp(module, ignored):
    names = [name for name, p in module.named_parameters() if any(p is other for other in ignored.parameters())]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
    return DistributedDataParallel(module)


WRAPPERS = {
    "ddp": ddp,
    "fsdp1": lambda module, ignored: FullyShardedDataParallel(
        module, device_id=torch.device("cpu"), ignored_states=list(ignored.parameters()) or None
    ),
    "fsdp2": lambda module, ignored: fully_shard(module, mesh=world_mesh(), ignored_params=set(ignored.parameters())),
}
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def make_model():
    return nn.Sequential(nn.Linear(32, 32), make_layer(hidden=32, width=64, num_shared_experts=1))


@on_ranks(2)
def test_fsdp1_and_composable_ddp_are_refused_and_change_nothing():
    plain, x = make_model(), torch.randn(5, 32)
    for part, ignored in [("", None), ("", "1"), ("", "1.experts"), ("1", None), ("1.experts", None)]:
        model = sharded_copy(plain, "all_to_all")
        outer = nn.Sequential(model.get_submodule(part), nn.Linear(1, 1))
        with refused(model, ValueError, "FSDP1 cannot be combined with sharded experts.*use fully_shard"):
            WRAPPERS["fsdp1"](outer, model.get_submodule(ignored) if ignored else nn.Identity())
        assert_close(model(x), plain(x))
    with refused(model, ValueError, "replicate cannot be combined with sharded experts"):
        replicate(model)(x)


@each_wrapper
@pytest.mark.parametrize("ignored", [None, "1", "1.experts"])
@on_ranks(2)
def test_sharding_a_wrapped_model_or_a_layer_of_it_is_refused(wrapper, ignored):
    model = make_model()
    layer, experts = model[1], model[1].experts
    wrapped = WRAPPERS[wrapper](model, model.get_submodule(ignored) if ignored else nn.Identity())
    for part in (wrapped, model, layer):
        with pytest.raises(ValueError, match=TOO_LATE):
            shard_experts(part, world_mesh(), PLANS["all_to_all"])
    assert layer.experts is experts


@each_wrapper
@pytest.mark.parametrize("part", ["router", "shared"])
@on_ranks(2)
def test_a_wrapper_inside_a_layer_is_refused_at_set_up_or_before_forward(wrapper, part):
    before, after = make_model()[1], sharded_copy(make_model()[1], "all_to_all")
    for layer in (before, after):
        setattr(layer, part, WRAPPERS[wrapper](getattr(layer, part), nn.Identity()))
    with pytest.raises(ValueError, match=TOO_LATE):
        shard_experts(before, world_mesh(), PLANS["all_to_all"])
    with pytest.raises(ValueError, match="holds only a part of a sharded layer"):
        after(torch.randn(5, 32))


@each_wrapper
@on_ranks(2)
def test_the_gradients_of_a_wrapper_beside_a_layer_are_not_summed(wrapper):
    model = sharded_copy(make_model(), "all_to_all")
    model[0] = WRAPPERS[wrapper](model[0], nn.Identity())
    with pytest.raises(ValueError, match="wrap it whole, train through the wrapper"):
        sum_gradients(model)


@on_ranks(2)
def test_other_wrappers_and_a_dropped_ddp_are_no_obstacle():
    model, x = DistributedDataParallel(make_model()).module, torch.randn(5, 32)
    expected = model(x)
    shard_experts(model, world_mesh(), PLANS["all_to_all"])
    model[1] = checkpoint_wrapper(model[1])
    model.load_state_dict(model.state_dict())
    assert_close(model(x), expected)


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q_proj, self.moe = nn.Linear(16, 16), make_layer(**options)

    def forward(self, x):
        return self.moe(self.q_proj(x))


@pytest.mark.parametrize("wrapper", ["modules_to_save", "checkpoint", "opaque"])
@pytest.mark.parametrize(("part", "first"), [("router", True), ("moe", True), ("router", False), ("experts", False)])
@on_ranks(2)
def test_a_wrapped_part_is_sharded_like_a_plain_one(wrapper, part, first):
    plain, x, wrap = Block(balanced=True), torch.randn(8, 16), part_wrappers.WRAPPERS[wrapper]
    model = wrap(copy.deepcopy(plain), part) if first else copy.deepcopy(plain)
    shard_experts(model, world_mesh(), AllToAll(static_tokens=8))
    model = model if first else wrap(model, part)
    assert_close(model(x), plain(x))
    with pytest.raises(ValueError, match="static_tokens is 8"):
        model(x[:3])
    with pytest.raises(ValueError, match="sharded already"):
        shard_experts(model, world_mesh(), AllToAll())


@on_ranks(2)
def test_what_hangs_on_the_experts_is_not_dropped_by_sharding():
    for attach in [
        lambda model: part_wrappers.WRAPPERS["modules_to_save"](model, "experts"),
        lambda model: part_wrappers.WRAPPERS["checkpoint"](model, "experts"),
        lambda model: part_wrappers.with_lora_on(model, "experts.b2"),
        lambda model: nn.utils.parametrizations.weight_norm(model.moe.experts, "w2"),
        lambda model: model.moe.experts.register_forward_hook(lambda _, __, y: 2 * y),
        lambda model: model.moe.experts.w2.register_hook(torch.neg),
        lambda model: model.moe.experts.w2.register_post_accumulate_grad_hook(print),  # As an optimiser in backward.
    ]:
        attach(model := Block(expert_bias=True))
        with refused(model, ValueError, "which sharding would (undo|drop)"):
            shard_experts(model, world_mesh(), AllToAll())


@pytest.mark.parametrize("plan", ["all_to_all", "experts"])
@on_ranks(2)
def test_an_export_of_a_share_is_refused(plan):
    model, x = sharded_copy(Block(), plan), torch.randn(5, 16)
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(model, (x,))
