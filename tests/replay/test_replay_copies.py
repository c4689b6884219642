"""A copy that is made while routes are recorded or replayed takes no part in either."""

import copy
import pickle

import pytest
import torch
from tiny_models import NUM_EXPERTS, TOP_K, tiny_model, token_ids
from torch import nn

from moe_hal import MoE, record_routes, replay_routes


def made_of_moe():
    return nn.Sequential(*(MoE(8, 4, NUM_EXPERTS, TOP_K) for _ in range(2))), torch.randn(2, 9, 8)


def from_transformers():
    return tiny_model("qwen3_moe"), token_ids()


def parametrized():
    model, tokens = from_transformers()
    nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.gate)
    return model, tokens


def pickled(model):
    stored = pickle.dumps(model)
    assert b"moe_hal.replay" not in stored
    return pickle.loads(stored)


def output(model, x):
    y = model(x)
    return getattr(y, "logits", y)


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


@pytest.mark.parametrize(
    ("make", "duplicate"),
    [(make, duplicate) for make in (made_of_moe, from_transformers) for duplicate in (copy.deepcopy, pickled)]
    + [(parametrized, copy.deepcopy)],
)
def test_a_copy_routes_for_itself_and_records_nothing(make, duplicate):
    model, x = make()
    routes = torch.rand(2, 9, 2, NUM_EXPERTS).topk(TOP_K).indices
    fresh, before = output(model, x), attributes(model)
    with record_routes(model) as outer, replay_routes(model, routes), record_routes(model) as inner:
        twin = duplicate(model)
        assert torch.equal(output(twin, x), fresh)
        assert not torch.equal(output(model, x), fresh)
    assert torch.equal(output(twin, x), fresh)
    assert attributes(twin) == attributes(model) == before
    assert torch.equal(outer.routes, routes.flatten(0, 1))
    assert torch.equal(inner.routes, outer.routes)
