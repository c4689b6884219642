"""Routers that do more than return one `topk`: by token id, with empty experts, or with the choice kept inside."""

import pytest
import torch
from tiny_models import ADOPTED_FAMILIES, NUM_EXPERTS, TOP_K, VOCABULARY, enable_checkpointing, tiny_model, token_ids
from torch.testing import assert_close

from moe_hal import record_routes, replay_routes
from moe_hal.integrations.transformers import register
from moe_hal.integrations.transformers.experts import experts_modules

IDS = token_ids()
# How many things each router chooses from, where that is more than the experts.
CHOICES = {"longcat_flash": NUM_EXPERTS + 3, "zaya": NUM_EXPERTS + 1}
FAMILIES = ["deepseek_v4", *CHOICES, *ADOPTED_FAMILIES]


@pytest.fixture(autouse=True)
def registered_and_seeded():
    torch.manual_seed(0)
    register()


def model_of(family, implementation="moe_hal"):
    model = tiny_model(family, implementation)
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            generator = torch.Generator().manual_seed(0)
            buffer.copy_(torch.rand(VOCABULARY, NUM_EXPERTS, generator=generator).topk(TOP_K).indices)
    return model


def step(model):
    model.zero_grad()
    (loss := model(IDS, labels=IDS, use_cache=False).loss).backward()
    return {"loss": loss} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_own_routes_change_no_bit_and_others_reach_the_experts(family):
    model, theirs = model_of(family), model_of(family, "eager")
    with record_routes(model) as recording:
        expected = step(model)
    with replay_routes(model, recording.routes):
        assert_close(step(model), expected, rtol=0, atol=0)

    tokens, layers, top_k = recording.routes.shape
    routes = torch.rand(tokens, layers, CHOICES.get(family, NUM_EXPERTS)).topk(top_k).indices
    routes[0] = -1
    seen, holders = [], experts_modules(model)
    # JetMoE's MLP comes first among its modules, and its attention last.
    holders[-1].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1].view(tokens, top_k)))
    with replay_routes(model, routes), record_routes(model) as again:
        found = step(model)
    assert torch.equal(again.routes[1:], routes[1:])
    real = (routes[1:, -1] < NUM_EXPERTS).all(-1)
    assert torch.equal(seen[0][1:][real].sort().values, routes[1:, -1][real].sort().values)
    routers = [model.get_submodule(name) for name in again.layers]
    assert all(any(each.grad is not None and each.grad.any() for each in router.parameters()) for router in routers)
    with replay_routes(theirs, routes):
        reference = step(theirs)
    assert_close({name: found[name] for name in reference}, reference, rtol=1e-4, atol=1e-4)


def test_deepseek_v4s_hashed_layer_records_its_table_and_replays_other_routes():
    model = model_of("deepseek_v4").train()
    block = model.model.layers[0].mlp
    with record_routes(model) as recording:
        model(IDS)
    assert torch.equal(recording.routes[:, 0], block.gate.tid2eid[IDS.flatten()])

    table, routes = block.gate.tid2eid.clone(), recording.routes.long()
    block.gate.tid2eid.add_(1).remainder_(NUM_EXPERTS)
    enable_checkpointing(model)
    with replay_routes(model, routes):
        loss = model(IDS, labels=IDS, use_cache=False).loss
    loss.backward()
    found = {"loss": loss} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    block.gate.tid2eid.copy_(table)
    assert_close(found, step(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_routes_are_those_of_the_whole_sequences(family):
    model = model_of(family)
    with record_routes(model) as sampled:
        sequences = model.generate(IDS[:, :4], max_new_tokens=3, do_sample=False)
    with record_routes(model) as whole, torch.no_grad():
        model(sequences)
    found, expected = (each.routes.unflatten(0, sequences.shape).sort().values for each in (sampled, whole))
    assert torch.equal(found[:, :-1], expected[:, :-1])
    assert (found[:, -1] == -1).all()


@pytest.mark.parametrize("family", ["llama4", "dbrx"])
def test_checkpointing_replays_after_the_block(family):
    model = model_of(family).train()
    routes = torch.rand(IDS.numel(), 2, NUM_EXPERTS).topk(TOP_K).indices
    with replay_routes(model, routes):
        expected = step(model)
    model.zero_grad()
    enable_checkpointing(model)
    with replay_routes(model, routes):
        loss = model(IDS, labels=IDS, use_cache=False).loss
    loss.backward()
    assert_close({"loss": loss} | {name: p.grad for name, p in model.named_parameters()}, expected)
