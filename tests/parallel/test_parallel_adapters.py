"""PEFT's adapters on sharded experts, beside one process."""

import copy
import tempfile

import pytest
import torch
from adapters import adapted, gradients, lora_config
from parallel_checks import PLANS, make_layer, refused, sharded_copy
from peft import PeftModel, get_peft_model
from rank_pools import on_ranks, world_mesh
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from moe_hal import Activation
from moe_hal.parallel import shard_experts, sum_gradients

TARGETS = ["w13", "w2"]


def make_model(format=None, experts=5, **options):
    model = nn.Sequential(make_layer(experts, hidden=32, width=96, expert_bias=True, **options))
    if format:
        model[0].experts.quantize(format)
    return model


def assert_trains_alike(sharded, plain, plan):
    x = torch.randn(7, 32)
    mine = slice(distributed.get_rank(), None, distributed.get_world_size()) if plan == "all_to_all" else slice(None)
    expected, found = plain(x), sharded(x[mine])
    for model, y in ((plain, expected), (sharded, found)):
        model.zero_grad()
        y.square().sum().backward()
    sum_gradients(sharded)
    assert_close(found, expected[mine])
    assert_close(gradients(sharded), gradients(plain))


@pytest.mark.parametrize("plan", PLANS)
@on_ranks(2)
def test_gradients_are_one_processs_whichever_comes_first(plan):
    interleaved = Activation("gpt_oss", 7.0, True)
    for base in (
        make_model(),
        make_model("int4"),
        make_model(activation=interleaved),
        make_model(experts=1, top_k=1, renormalize=False),
    ):
        plain = adapted(copy.deepcopy(base), TARGETS)
        assert_trains_alike(adapted(sharded_copy(base, plan), TARGETS), plain, plan)
        plain.zero_grad()
        assert_trains_alike(sharded_copy(plain, plan), plain, plan)


@pytest.mark.parametrize("plan", PLANS)
@on_ranks(2)
def test_every_rank_starts_alike_and_saves_the_whole_adapter(plan):
    base, x = make_model("int4"), torch.randn(5, 32)
    model = sharded_copy(base, plan)
    with torch.random.fork_rng():
        torch.manual_seed(distributed.get_rank())
        model = get_peft_model(model, lora_config(TARGETS, init_lora_weights=False))
    model(x).square().sum().backward()
    sum_gradients(model)
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for fresh in (sharded_copy(base, plan), base):
            assert_close(PeftModel.from_pretrained(fresh, folder)(x), model(x))


@pytest.mark.parametrize("format", [None, "int4"])
@on_ranks(2)
def test_ddp_averages_an_adapter_on_whole_experts(format):
    alone, rank = adapted(make_model(format), TARGETS), distributed.get_rank()
    model = DistributedDataParallel(copy.deepcopy(alone))
    # A second step shows that every factor was reduced in the first. A single token leaves some experts idle.
    for tokens in (7, 1):
        x = torch.randn(2, tokens, 32, generator=torch.Generator().manual_seed(tokens))
        model(x[rank]).square().sum().backward()
        (alone(x).square().sum() / 2).backward()
        assert all(grad.any() for grad in gradients(alone).values())
        assert_close(gradients(model.module), gradients(alone))


@on_ranks(2)
def test_merging_and_an_adapter_on_a_bias_are_refused():
    model = adapted(shard_experts(make_model(), world_mesh(), PLANS["experts"]), [*TARGETS, "router.weight"])
    with refused(model, ValueError, "cannot be merged into sharded experts"):
        model.merge_and_unload()
    with pytest.raises(ValueError, match="cannot adapt b2 of sharded experts"):
        adapted(model.unload(), ["b2"])
