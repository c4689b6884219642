"""Recording a decoding loop that changes its transformers cache."""

import copy
import random
import weakref

import pytest
import torch
from tiny_models import cache_of, continuing, needs_the_pinned_transformers, tiny_model, token_ids
from transformers import StaticCache

from moe_hal import record_routes


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def check_routes(model, recording, *batches):
    with record_routes(model) as expected:
        for tokens in batches:
            model(tokens)
    assert torch.equal(recording.routes.sort().values, expected.routes.sort().values)


def extend(model, cache, tokens, seed=1):
    new = token_ids(len(tokens), 1, seed=seed)
    model(new, **continuing(cache))
    return torch.cat((tokens, new), dim=1)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h", "static"])
def test_routes_follow_a_reordered_cache(family):
    model, tokens = tiny_model(family.replace("static", "qwen3_moe")), token_ids(3, 4)
    cache = StaticCache(model.config, max_cache_len=8) if family == "static" else None
    with record_routes(model) as outer, record_routes(model) as inner:
        cache = cache_of(model(tokens, **continuing(cache), use_cache=True))
        for order in torch.tensor([[1, 0, 2], [2, 2, 0]]):
            cache.reorder_cache(order)
            tokens = extend(model, cache, tokens[order])
        cache.reorder_cache(order)
    for recording in (outer, inner):
        check_routes(model, recording, tokens[order])
    assert not any("reorder_cache" in vars(layer) for layer in cache.layers)


@pytest.mark.parametrize("seed", range(5))
def test_random_changes_to_a_cache(seed):
    model, tokens, choose = tiny_model("qwen3_moe"), token_ids(2, 8), random.Random(seed)
    with record_routes(model) as recording:
        cache = cache_of(model(tokens, use_cache=True))
        for step in range(8):
            change = choose.choice(["reorder_cache", "batch_select_indices", "repeat", "crop", "copy", "shallow copy"])
            if change == "repeat":
                cache.batch_repeat_interleave(2)
                tokens = tokens.repeat_interleave(2, dim=0)
            elif change == "crop":
                cache.crop(-2)
                tokens = tokens[:, :-2]
            elif change.endswith("copy"):
                cache = copy.deepcopy(cache) if change == "copy" else copy.copy(cache)
            else:
                getattr(cache, change)(order := torch.randint(len(tokens), (len(tokens),)))
                tokens = tokens[order]
            tokens = extend(model, cache, tokens, step)
    check_routes(model, recording, tokens)


def test_each_branch_of_a_copied_cache_is_a_whole_batch():
    model, prompt = tiny_model("qwen3_moe"), token_ids(2, 4)
    with record_routes(model) as recording:
        cache = cache_of(model(prompt, use_cache=True))
        first = extend(model, copy.deepcopy(cache), prompt)
        cache.batch_select_indices(torch.tensor([1]))
        second = extend(model, cache, prompt[1:], seed=2)
    check_routes(model, recording, first, second)


def test_reusing_the_cache_of_generate_leaves_its_routes():
    model, prompt = tiny_model("qwen3_moe"), token_ids(2, 4)
    with record_routes(model) as recording:
        cache = cache_of(model.generate(prompt, max_new_tokens=3, return_dict_in_generate=True))
        first = recording.routes
        cache.crop(-2)
        cache.reorder_cache(torch.tensor([1, 0]))
        tokens = extend(model, cache, prompt.flip(0))
    with record_routes(model) as second:
        model(tokens)
    assert torch.equal(recording.routes, torch.cat((first, second.routes)))


def test_a_reset_cache_begins_a_new_batch():
    needs_the_pinned_transformers()
    model, first, second = tiny_model("qwen3_moe"), token_ids(2, 4), token_ids(3, 5, seed=1)
    with record_routes(model) as recording:
        cache = cache_of(model(first, use_cache=True))
        cache.reset()
        model(second, **continuing(cache))
    check_routes(model, recording, first, second)


def swap_by_hand(cache):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.flip(0), layer.values.flip(0)


def swap_in_place(cache):
    for layer in cache.layers:
        layer.keys.copy_(layer.keys.flip(0))


@pytest.mark.parametrize(
    ("change", "sequences", "message"),
    [
        (swap_by_hand, 2, "tensors have changed"),
        (swap_in_place, 2, "tensors have changed"),
        (lambda cache: cache.batch_select_indices(torch.tensor([1])), 1, "began with 2 sequences"),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_a_change_that_would_lose_track_of_routes_is_refused(change, sequences, message, inference):
    model, prompt = tiny_model("qwen3_moe"), token_ids(2, 4)
    with record_routes(model) as recording, torch.inference_mode() if inference else torch.no_grad():
        cache = cache_of(model(prompt, use_cache=True))
        change(cache)
        with pytest.raises(ValueError, match=message):
            extend(model, cache, prompt[:sequences])
    assert cache.get_seq_length() == 4
    check_routes(model, recording, prompt)


def test_recording_keeps_no_cache_alive():
    model = tiny_model("qwen3_moe")
    with record_routes(model):
        keys = weakref.ref(cache_of(model(token_ids(), use_cache=True)).layers[0].keys)
        assert keys() is None
