"""PEFT's adapters on the layers of `replace_linears`."""

import peft
import pytest
import torch
from adapters import MATRICES, adapted, gradients
from dense_twins import assert_same_logits, coded, logits, rounded, twin_of
from tiny_models import tiny_model, token_ids
from torch import nn

from moe_hal.integrations.transformers import quantize_experts, replace_linears

TARGETS = {"target_modules": ["q_proj", "o_proj"]}


def trained(model):
    model(token_ids(), labels=token_ids()).loss.backward()
    return gradients(model)


def test_adapters_on_dense_codes_and_experts_train_and_load_as_on_floats(tmp_path):
    def base():
        return quantize_experts(rounded("qwen3_moe"), "fp8", progress=False)

    options = {**TARGETS, "modules_to_save": ["lm_head"]}
    model, twin = adapted(base(), MATRICES, **options), adapted(twin_of(base()), MATRICES, **options)
    found = trained(model)
    torch.testing.assert_close(found, trained(twin))
    assert all(any(part in key for key in found) for part in ("q_proj.lora_A", "experts.lora_B", "lm_head"))
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path)
    for fresh in (base(), twin_of(base())):
        assert_same_logits(peft.PeftModel.from_pretrained(fresh, tmp_path), model)


def test_adapters_that_came_first_stay_in_floats():
    model = replace_linears(adapted(tiny_model("granite"), [], **TARGETS), "int8", progress=False)
    assert "base_model.model.model.layers.0.self_attn.q_proj.base_layer" in coded(model)
    assert not any("lora" in path for path in coded(model))
    assert_same_logits(model, adapted(rounded(), [], **TARGETS))


@pytest.mark.parametrize("targets", ["all-linear", ".*_proj.*"])
def test_the_usual_qlora_recipe_trains(targets):
    model = peft.prepare_model_for_kbit_training(rounded(dtype=torch.bfloat16))
    model = adapted(model, [], target_modules=targets, modules_to_save=["lm_head"], exclude_modules=".*experts.*")
    found = trained(model)
    assert sum("self_attn" in key for key in found) == 16
    assert all(grad.dtype == torch.float32 and grad.any() for grad in found.values())


def test_merging_into_floats_is_pefts_own():
    model = adapted(replace_linears(tiny_model("granite")), [], **TARGETS)
    assert_same_logits(model.merge_and_unload(), adapted(tiny_model("granite"), [], **TARGETS))


def test_merging_into_codes_rounds_the_sum_and_unmerging_is_exact():
    model = adapted(rounded(), [], **TARGETS)
    before, layer = logits(model), model.get_base_model().model.layers[0].self_attn.q_proj
    expected = layer.base_layer.weight.dequantize(torch.float32)[0] + layer.get_delta_weight("default")
    with pytest.warns(UserWarning, match="dense layers in int8 rounds them again"):
        model.merge_adapter()
    error = layer.base_layer.weight.dequantize(torch.float32)[0] - expected
    assert (error.abs() <= expected.abs().amax(1, keepdim=True) / 250).all()
    model.unmerge_adapter()
    assert torch.equal(logits(model), before)
    with pytest.warns(UserWarning, match="rounds them again"):
        assert coded(model.merge_and_unload()) == coded(rounded())


def test_an_adapter_on_tied_codes_runs_but_does_not_merge():
    options = {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}
    with pytest.warns(UserWarning, match="tie"):
        model, twin = (adapted(each, [], **options) for each in (rounded(tied=True), twin_of(rounded(tied=True))))
    with pytest.raises(ValueError, match=r"cannot merge into .* tied"):
        model.merge_and_unload()
    assert_same_logits(model, twin)


def test_dora_gets_the_floats_that_it_needs_or_is_refused():
    with pytest.raises(ValueError, match="DoRA needs"):
        adapted(rounded(), [], **TARGETS, use_dora=True)
    model = replace_linears(adapted(tiny_model("granite"), [], **TARGETS, use_dora=True), "int8", progress=False)
    assert type(model.get_base_model().model.layers[0].self_attn.q_proj.weight) is nn.Parameter
    assert_same_logits(model, twin_of(model))
