"""Recording and replaying the routes of transformers' models."""

import copy
from contextlib import contextmanager

import pytest
import torch
from part_wrappers import WRAPPERS, with_lora_on
from tiny_models import (
    FAMILIES,
    NUM_EXPERTS,
    TOP_K,
    cache_of,
    continuing,
    enable_checkpointing,
    tiny_config,
    tiny_model,
    token_ids,
)
from transformers import AutoConfig, AutoModelForCausalLM

from moe_hal.integrations.transformers import register
from moe_hal.replay import record_routes, replay_routes

MAIN_FAMILIES = ["qwen3_moe", "granite", "mixtral", "deepseek_v3", "gpt_oss"]
LEFT_PADDED = torch.tensor([[1] * 6, [0, 0] + [1] * 4])
SMALL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def routes_of(model, *args, **kwargs):
    with record_routes(model) as recording:
        model(*args, **kwargs)
    return recording.routes


@contextmanager
def experts_inputs(model):
    """Collects the ids and weights that reach each layer's experts, which no patch of a router can fake."""
    seen = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: seen.append(args[1:]))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    yield seen
    for hook in hooks:
        hook.remove()


def ids_in(seen):
    return torch.stack([ids for ids, _ in seen], dim=1)


def random_routes(model, tokens):
    layers = sum(name.endswith(".experts") for name, _ in model.named_modules())
    return torch.rand(tokens, layers, NUM_EXPERTS).topk(TOP_K).indices


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_replaying_a_models_own_routes_changes_no_bit(family):
    model, tokens = tiny_model(family), token_ids()
    with experts_inputs(model) as seen, record_routes(model) as recording:
        expected = loss_and_gradients(model, model(tokens, labels=tokens).loss)
    assert recording.routes.dtype == torch.int8
    assert torch.equal(recording.routes, ids_in(seen))
    with replay_routes(model, recording.routes):
        found = loss_and_gradients(model, model(tokens, labels=tokens).loss)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("implementation", ["eager", "moe_hal"])
def test_any_routes_reach_the_experts_and_the_router_learns(family, implementation):
    register()
    model, tokens = tiny_model(family, implementation), token_ids()
    routes, fresh = random_routes(model, tokens.numel()), model(tokens).logits
    with experts_inputs(model) as seen, replay_routes(model, routes.to(torch.uint16)), record_routes(model) as again:
        gradients = loss_and_gradients(model, model(tokens, labels=tokens).loss)
    assert torch.equal(ids_in(seen), routes)
    assert torch.equal(again.routes, routes)
    assert all(gradients[f"{name}.weight"].any() for name in again.layers)
    assert torch.equal(model(tokens).logits, fresh)
    assert not any("forward" in vars(module) for name, module in model.named_modules() if name in again.layers)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_even_after_the_block(family, reentrant):
    model, tokens = tiny_model(family).train(), token_ids()
    routes, results = random_routes(model, tokens.numel()), []
    for _ in range(2):
        unreplayed = model(tokens, labels=tokens, use_cache=False).loss
        with replay_routes(model, routes):
            loss = unreplayed + model(tokens, labels=tokens, use_cache=False).loss
        results.append(loss_and_gradients(model, loss))
        enable_checkpointing(model, {"use_reentrant": reentrant})
    torch.testing.assert_close(*results)
    with record_routes(model) as recording:
        model(tokens, labels=tokens).loss.backward()
    assert recording.routes.shape == routes.shape


def test_an_expert_outside_todays_groups_keeps_its_score():
    settings = {name: getattr(tiny_config("deepseek_v3"), name) for name in FAMILIES["deepseek_v3"][1]}
    settings |= {"num_experts_per_tok": TOP_K, "topk_method": "group_limited_greedy", "num_hidden_layers": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v2", **SMALL | settings))
    tokens, logits = token_ids(), []
    routes = random_routes(model, tokens.numel())
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, out: logits.append(out[0]))
    with experts_inputs(model) as seen, replay_routes(model, routes):
        model(tokens)
    torch.testing.assert_close(seen[0][1], logits[0].softmax(1).gather(1, routes[:, 0]))


def check_generated_routes(model, sequences, routes, mask=None):
    """They must be what one forward over the sequences chooses, with nothing for the last tokens."""
    full_mask = torch.ones_like(sequences)
    if mask is not None:
        full_mask[:, : mask.shape[1]] = mask
    inputs = {"attention_mask": full_mask, "position_ids": (full_mask.cumsum(1) - 1).clamp(min=0)}
    expected = routes_of(model, sequences, **inputs).unflatten(0, sequences.shape)
    expected[:, -1] = -1
    real = full_mask.flatten().bool()
    assert torch.equal(routes[real].sort().values, expected.flatten(0, 1)[real].sort().values)
    with replay_routes(model, routes):
        used = routes_of(model, sequences, **inputs)
    assert torch.equal(used[routes >= 0], routes[routes >= 0])
    assert (used >= 0).all()


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in [*MAIN_FAMILIES, "nemotron_h"]]
    + [
        ("qwen3_moe", {"use_cache": False}),
        ("qwen3_moe", {"cache_implementation": "static"}),
        ("qwen3_moe", {"num_return_sequences": 3}),
        ("qwen3_moe", {"prefill_chunk_size": 4}),
    ],
    ids=str,
)
def test_recording_across_generate_with_padding(family, options):
    model = tiny_model(family)
    with record_routes(model) as recording:
        sequences = model.generate(
            token_ids(2, 6), attention_mask=LEFT_PADDED, max_new_tokens=4, do_sample=True, **options
        )
    mask = LEFT_PADDED.repeat_interleave(len(sequences) // 2, dim=0)
    check_generated_routes(model, sequences, recording.routes, mask)
    assert "generate" not in vars(model)


def test_rejected_drafts_leave_no_routes():
    model, assistant = tiny_model("qwen3_moe"), tiny_model("qwen3_moe", seed=1)
    assistant.generation_config.assistant_confidence_threshold = 0
    with record_routes(model) as recording:
        sequences = model.generate(token_ids(1, 6), max_new_tokens=5, assistant_model=assistant)
    check_generated_routes(model, sequences, recording.routes)


def test_generate_from_embeddings_covers_the_prompt_too():
    model, prompt = tiny_model("qwen3_moe"), token_ids(2, 6)
    with record_routes(model) as recording:
        new = model.generate(inputs_embeds=model.get_input_embeddings()(prompt), max_new_tokens=3)
    check_generated_routes(model, torch.cat((prompt, new), dim=1), recording.routes)


def test_several_generates_follow_one_another():
    model = tiny_model("qwen3_moe")
    with record_routes(model) as recording:
        first = model.generate(token_ids(2, 6), max_new_tokens=2, return_dict_in_generate=True).sequences
        second = model.generate(token_ids(3, 4), max_new_tokens=3)
    check_generated_routes(model, first, recording.routes[: first.numel()])
    check_generated_routes(model, second, recording.routes[first.numel() :])


def test_a_decoding_loop_is_followed_by_its_cache():
    model, tokens = tiny_model("qwen3_moe"), token_ids(2, 6)
    with record_routes(model) as recording:
        cache = cache_of(model(tokens[:, :4], use_cache=True))
        model(tokens[:, 4:5], **continuing(cache))
        model(input_ids=tokens[:, 5:], **continuing(cache))
    assert torch.equal(recording.routes, routes_of(model, tokens))


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"guidance_scale": 2.0}, {"guidance_scale": 2.0, "use_cache": False}], ids=str
)
def test_generation_that_we_cannot_follow_is_refused(options):
    model = tiny_model("qwen3_moe")
    with pytest.raises(ValueError, match="routes of Qwen3Moe"), record_routes(model):
        model.generate(token_ids(1, 6), max_new_tokens=2, **options)


def test_the_expert_count_comes_from_the_config():
    model, tokens = tiny_model("qwen3_moe", num_experts=200), token_ids()
    assert routes_of(model, tokens).dtype == torch.int16
    routes = torch.tensor([199, 0], dtype=torch.uint8).expand(18, 2, 2)
    with replay_routes(model, routes):
        assert torch.equal(routes_of(model, tokens), routes)
    with pytest.raises(ValueError, match=r"\[0, 200\)"), replay_routes(model, routes + 1):
        pass


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (torch.zeros(1, 2, 2).long(), "cover 1 tokens, but this forward has 18"),
        (torch.zeros(18, 3, 2).long(), "MoE layers"),
        (torch.tensor([3, -1]).expand(18, 2, 2), "all -1 or none"),
    ],
)
def test_bad_routes_fail(routes, message):
    model = tiny_model("deepseek_v3")
    with pytest.raises(ValueError, match=message), replay_routes(model, routes):
        model(token_ids())


@pytest.mark.parametrize(("model_type", "name"), [("llama", "LlamaForCausalLM"), ("phimoe", "Phimoe")])
def test_other_models_are_refused_by_name(model_type, name):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL))
    with pytest.raises(ValueError, match=f"cannot record or replay the routes of {name}"):
        routes_of(model, token_ids())


def test_a_router_that_changes_its_choice_is_refused():
    model = tiny_model("mixtral")
    router = model.model.layers[0].mlp.gate
    choose = router.forward
    router.forward = lambda x: (*choose(x)[:2], (choose(x)[2] + 1) % NUM_EXPERTS)
    with pytest.raises(ValueError, match="MixtralTopKRouter does not return"):
        routes_of(model, token_ids())


@pytest.mark.parametrize("part", ["gate", "experts", "mlp"])
@pytest.mark.parametrize("wrapper", [*WRAPPERS, "lora"])
def test_a_wrapped_part_records_and_replays(wrapper, part):
    torch.compiler.reset()
    plain, tokens = tiny_model("qwen3_moe"), token_ids()
    routes, model = random_routes(plain, tokens.numel()), copy.deepcopy(plain)
    parameters = {"gate": ["gate.weight"], "experts": ["experts.down_proj"], "mlp": ["gate.weight", "down_proj"]}
    model = with_lora_on(model, *parameters[part]) if wrapper == "lora" else WRAPPERS[wrapper](model, part)
    assert torch.equal(routes_of(model, tokens), routes_of(plain, tokens))
    results = []
    for each in (model, plain):
        embeds = plain.get_input_embeddings()(tokens).detach().requires_grad_()
        with replay_routes(each, routes):
            loss = each(inputs_embeds=embeds, labels=tokens, use_cache=False).loss
        loss.backward()
        results.append((loss, embeds.grad))
    torch.testing.assert_close(*results)


def test_generate_is_recorded_through_peft():
    model = WRAPPERS["modules_to_save"](tiny_model("qwen3_moe"), "gate")
    with record_routes(model) as recording:
        sequences = model.generate(token_ids(2, 6), max_new_tokens=3)
    check_generated_routes(model, sequences, recording.routes)


@pytest.mark.parametrize("family", ["qwen3_moe", "granite"])
def test_routes_or_a_mask_for_a_transposed_batch_are_refused(family):
    model, tokens = tiny_model(family), token_ids(2, 9)
    routes = random_routes(model, 18)
    for given, mask in ((routes.unflatten(0, (9, 2)), None), (routes, torch.ones(9, 2, dtype=torch.bool))):
        with pytest.raises(ValueError, match=r"\[9, 2\], but .* \[2, 9\]"), replay_routes(model, given, mask=mask):
            model(input_ids=tokens)
    with replay_routes(model, routes.unflatten(0, (2, 9))):
        assert torch.equal(routes_of(model, tokens), routes)


def test_another_micro_batch_in_one_block_is_refused():
    model, tokens = tiny_model("qwen3_moe"), token_ids()
    with replay_routes(model, routes_of(model, tokens)):
        assert torch.equal(model(tokens).logits, model(input_ids=tokens).logits)
        with replay_routes(model, random_routes(model, 18)):
            model(token_ids(seed=1))
        with pytest.raises(ValueError, match="one block for each micro-batch"):
            model(token_ids(seed=1))
