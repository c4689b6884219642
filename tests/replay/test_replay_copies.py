"""A copy that is made while routes are recorded or replayed takes no part in either."""

import copy
import pickle

import pytest
import torch
from part_wrappers import WRAPPERS
from tiny_models import NUM_EXPERTS, TOP_K, tiny_model, token_ids
from torch import nn

from moe_hal import MoE, record_routes, replay_routes
from moe_hal.integrations.transformers import register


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


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_compiled_model_does_not_call_the_original(duplicate):
    model, x = made_of_moe()
    fresh = model(x)
    model.compile(backend="eager")
    with replay_routes(model, torch.zeros(18, 2, TOP_K, dtype=torch.int8)):
        assert torch.equal(duplicate(model)(x), fresh)


def exportable():
    register()
    return tiny_model("qwen3_moe", "moe_hal", use_cache=False), token_ids()


@pytest.mark.parametrize(("make", "strict"), [(made_of_moe, False), (made_of_moe, True), (exportable, False)])
def test_an_exported_program_routes_for_itself_and_records_nothing(make, strict):
    model, x = make()
    with record_routes(model) as recording, replay_routes(model, torch.zeros(18, 2, TOP_K, dtype=torch.int8)):
        program = torch.export.export(model, (x,), strict=strict)
    torch.testing.assert_close(output(program.module(), x), output(model, x))
    assert len(recording.routes) == 0


@pytest.mark.parametrize("part", ["gate", "mlp"])
def test_a_block_in_which_a_copy_took_a_router_s_place_is_refused(part):
    for block in (record_routes, lambda model: replay_routes(model, torch.zeros(18, 2, TOP_K, dtype=torch.int8))):
        model, _ = from_transformers()
        with pytest.raises(ValueError, match="replaced inside the block"), block(model):
            WRAPPERS["modules_to_save"](model, part)
