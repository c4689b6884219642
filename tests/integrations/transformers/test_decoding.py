"""Grouped attention, the growing cache and the compiled step each give what transformers' own would."""

import copy
import pickle

import pytest
import torch
from helpers.tiny_models import cache_of, continuing, tiny_model, token_ids
from torch.testing import assert_close
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moe_hal.integrations.transformers import compile_decoding, quantize_experts, register
from moe_hal.integrations.transformers.attention import attend
from moe_hal.integrations.transformers.growing_cache import GrowingLayer

GREEDY = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def _registered():
    register()


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, :3] = 0
    return {"input_ids": token_ids(batch, length), "attention_mask": mask}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("queries", [1, 5])
def test_attention_is_unchanged(dtype, key_heads, queries):
    module = tiny_model("qwen3_moe", "moe_hal", num_key_value_heads=key_heads).model.layers[0].self_attn
    query = torch.randn(2, queries, 4, 8).transpose(1, 2).to(dtype)
    key, value = torch.randn(2, key_heads, 5, 8).to(dtype), torch.randn(2, key_heads, 5, 6).to(dtype)
    masks = [None, torch.rand(2, 1, queries, 5) < 0.8, *(torch.randn(2, n, queries, 5).to(dtype) for n in (1, 4))]
    for mask in masks:
        for options in ({}, {"is_causal": True}, {"position_bias": torch.randn(1, 4, queries, 5).to(dtype)}):
            arguments = module, query, key, value, mask
            with torch.no_grad():
                found, expected = (
                    each(*arguments, scaling=0.3, **options)[0] for each in (attend, sdpa_attention_forward)
                )
            assert_close(found, expected, atol=2 * torch.finfo(dtype).eps, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("implementation", "rows"), [("moe_hal", 2), ("grouped_mm", 1)])
def test_only_our_models_have_their_heads_grouped(implementation, rows, monkeypatch):
    def spy(query, *arguments, **options):
        seen.append(query.shape[2])
        return original(query, *arguments, **options)

    seen, original = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    model = tiny_model("granite", implementation, dtype=torch.bfloat16)
    model.generate(token_ids(1, 5), max_new_tokens=2)
    assert seen == [5, 5, rows, rows]


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss", "nemotron_h"])
def test_generating_gives_what_transformers_cache_does(family):
    model, options, outputs = tiny_model(family, "moe_hal"), {**padded(2, 7), "max_new_tokens": 4}, []
    expected = model.generate(**options, **GREEDY)
    model.register_forward_hook(lambda *arguments: outputs.append(arguments[-1]))
    model.generate(**options, do_sample=False)
    assert_close(tuple(output.logits[:, -1] for output in outputs), expected.logits)
    kinds = [set(map(type, cache_of(output).layers)) for output in (outputs[-1], expected)]
    assert [each & {GrowingLayer, DynamicLayer} for each in kinds] == [{GrowingLayer}, {DynamicLayer}]


def test_other_models_may_name_the_arguments_that_prepare_a_cache():
    """As Kyutai's speech model does."""
    found, sizes = {}, {"batch_size": 1, "max_cache_length": 8}
    tiny_model("granite")._prepare_cache_for_generation(
        generation_config=GenerationConfig(use_cache=True), model_kwargs=found, generation_mode=None, **sizes
    )
    assert [type(cache) for cache in found.values()] == [DynamicCache]


def test_the_cache_grows_in_place_and_never_changes_what_it_gave_out():
    generator = torch.Generator().manual_seed(0)
    pairs, given = [(GrowingLayer(), DynamicLayer())], []
    changes = {
        0: lambda layer: layer.crop(-1) if layer.get_seq_length() > 1 else None,
        1: lambda layer: layer.reorder_cache(torch.tensor([1, 0])),
        2: lambda layer: layer.batch_select_indices(torch.tensor([0, 0])) if layer.is_initialized else None,
    }
    for step in range(400):
        pair = pairs[torch.randint(len(pairs), (), generator=generator)]
        action = int(torch.randint(40, (), generator=generator))
        if action in changes:
            for layer in pair:
                changes[action](layer)
        elif action in (3, 4) and len(pairs) < 4:
            pairs.append(tuple(map(copy.copy if action == 3 else copy.deepcopy, pair)))
        keys, values = torch.randn(2, 2, 1 + step % 3, 4), torch.randn(2, 2, 1 + step % 3, 3)
        with torch.inference_mode() if action == 5 else torch.no_grad():
            given.append([layer.update(keys, values) for layer in pair])
    for found, expected in given:
        assert_close(found, expected, rtol=0, atol=0)
    assert len({found[0].data_ptr() for found, _ in given}) < len(given) / 4


def test_gradients_pass_through_the_cache():
    layer, parts = GrowingLayer(), [torch.randn(1, 1, 2, 4, requires_grad=True) for _ in range(3)]
    sum(layer.update(part, part)[0].square().sum() for part in parts).backward()
    assert_close([part.grad for part in parts], [2 * uses * part for uses, part in zip((3, 2, 1), parts, strict=True)])


def counted_programs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_one_inductor_program_serves_every_length(capsys):
    torch.compiler.reset()
    model = quantize_experts(tiny_model("gpt_oss", sliding_window=8, intermediate_size=32), "int4", progress=False)
    before = counted_programs()
    options = compile_decoding(model, batch_size=2)
    assert "Compiling" in capsys.readouterr().err
    for length, new_tokens in [(4, 3), (40, 9)]:
        inputs = {**padded(2, length), "max_new_tokens": new_tokens, **GREEDY}
        assert_close(model.generate(**inputs, **options).logits, model.generate(**inputs).logits, atol=1e-4, rtol=0)
    assert counted_programs() == before + 1


@pytest.fixture(scope="module")
def traced():
    """A model and its options, with Dynamo's programs run as they are traced. Inductor would take far longer."""
    torch.compiler.reset()
    register()
    model = tiny_model("qwen3_moe", "moe_hal", num_hidden_layers=1)
    with torch.compiler.set_stance("force_eager"):
        options = compile_decoding(model, progress=False)
    options["compile_config"].backend, options["compile_config"].options = "eager", None
    model.generate(token_ids(1, 2), max_new_tokens=2, **options)
    return model, options


def assert_same_answer(model, options, **inputs):
    inputs = {"max_new_tokens": 3, **GREEDY, **inputs}
    expected = model.generate(**inputs)
    found = model.generate(**inputs, **options)
    assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    return found


def test_hooks_that_come_after_compiling_are_called(traced):
    def double(module, arguments, output):
        return 2 * output if module is model.lm_head else None

    model, options = traced
    for add in (torch.nn.modules.module.register_module_forward_hook, model.lm_head.register_forward_hook):
        with add(double):
            assert_same_answer(model, options, input_ids=token_ids(1, 5))


def test_other_ways_of_generating_need_no_other_program(traced):
    (model, options), ids, before = traced, token_ids(1, 12), counted_programs()
    assert_same_answer(model, options, input_ids=ids, prefill_chunk_size=5)
    for way in ({"num_beams": 2}, {"disable_compile": True}):
        assert type(cache_of(assert_same_answer(model, options, input_ids=ids, **way))) is DynamicCache
    first = assert_same_answer(model, options, input_ids=ids)
    longer = torch.cat([first.sequences, ids], 1)
    assert_same_answer(model, options | continuing(cache_of(first)), input_ids=longer)
    assert counted_programs() == before


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def test_the_cache_has_room_for_a_prompt_of_embeddings(uncompiled):
    model = tiny_model("qwen3_moe", "moe_hal", num_hidden_layers=1)
    assert_same_answer(model, compile_decoding(model, progress=False), inputs_embeds=torch.randn(1, 2050, 32))


def test_layers_that_share_a_mask_have_caches_of_one_size(uncompiled):
    layer_types = ["sliding_attention", "compressed_sparse_attention"]
    model = tiny_model("deepseek_v4", "moe_hal", layer_types=layer_types, sliding_window=8)
    assert_same_answer(model, compile_decoding(model, progress=False), **padded(1, 5))


def test_a_returned_cache_keeps_nothing_but_its_tokens(uncompiled, monkeypatch):
    model = tiny_model("qwen3_moe", "moe_hal", num_hidden_layers=1)
    options = compile_decoding(model, progress=False)
    first = assert_same_answer(model, options, input_ids=token_ids(1, 5))
    (layer,) = cache_of(first).layers
    layer.keys[:, :, 7:] = layer.values[:, :, 7:] = 1
    loaded = pickle.loads(pickle.dumps(cache_of(first)))
    assert not loaded.layers[0].keys[:, :, 7:].any()
    assert not loaded.layers[0].values[:, :, 7:].any()
    assert_same_answer(model, options | continuing(loaded), input_ids=first.sequences)
    with pytest.raises(ValueError, match="room for 2048 tokens"):
        model.generate(first.sequences, max_new_tokens=2048, **options, **continuing(loaded))
    with pytest.raises(ValueError, match="cannot continue from a DynamicCache"):
        model.generate(first.sequences, max_new_tokens=2, **options, **continuing(DynamicCache()))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)  # As in a user's own compiled forward.
    assert layer.get_mask_sizes(1) == (8, 0)
