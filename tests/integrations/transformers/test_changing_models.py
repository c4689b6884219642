"""A change to a model's experts happens whole or not at all, and whatever is stored is taken on or refused."""

import copy
import itertools
import weakref

import pytest
import torch
from part_wrappers import WRAPPERS
from peft import LoraConfig, PromptTuningConfig, get_peft_model, prepare_model_for_kbit_training
from quantized_checkpoints import read_shards, sizes, write_shards
from tiny_models import tiny_config, tiny_model, token_ids
from transformers import AutoModelForCausalLM
from weight_wrappers import PARAMETRIZATIONS, assert_holds, snapshot

from moe_hal import quantize
from moe_hal.integrations.transformers import expert_bytes, load_quantized, quantize_experts, quantize_model

RECIPES = {
    "float32": None,
    "int4": {"format": "int4"},
    "int4 with zeros": {"format": "int4", "zero_points": True},
    "mxfp4": {"format": "mxfp4"},
    "fp8": {"format": "fp8"},
}


def model_in(form="float32", seed=0, family="qwen3_moe"):
    model = tiny_model(family, seed=seed, **sizes(family))
    return model if RECIPES[form] is None else quantize_experts(model, **RECIPES[form], progress=False)


@torch.no_grad()
def logits(model):
    return model(token_ids()).logits


def experts(model, layer):
    return model.model.layers[layer].mlp.experts


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("held", "stored"), list(itertools.permutations(RECIPES, 2)))
def test_load_state_dict_takes_on_the_stored_form(held, stored, family):
    model, other = model_in(held, 0, family), model_in(stored, 1, family)
    model.load_state_dict(other.state_dict())
    assert_holds(model, other.state_dict())
    torch.testing.assert_close(logits(model), logits(other), atol=1e-4, rtol=1e-4)
    assert hasattr(model.config, "quantization_config") == (stored != "float32")


@pytest.mark.parametrize("way", ["body", "meta", "checkpointed", "file"])
def test_other_ways_to_load_a_state_dict(way, tmp_path):
    model, other = model_in(), model_in("mxfp4", 1)
    if way == "body":
        model.model.load_state_dict(other.model.state_dict())
        model.lm_head.load_state_dict(other.lm_head.state_dict())
    elif way == "meta":
        rotary = copy.deepcopy(model.model.rotary_emb)
        model.to("meta").load_state_dict(other.state_dict(), assign=True)
        model.model.rotary_emb = rotary
    elif way == "checkpointed":
        WRAPPERS["checkpoint"](model, "experts").load_state_dict(other.state_dict())
    else:
        other.save_pretrained(tmp_path)
        model.load_state_dict(read_shards(tmp_path))
    assert torch.equal(logits(model), logits(other))
    assert list(expert_bytes(model.dequantize())) == ["float32"]


@pytest.mark.parametrize("held", ["float32", "int4", "int4 with zeros"])
@pytest.mark.parametrize("part", ["zeros", "scale", "layout"])
def test_a_lost_tensor_is_refused_however_it_is_loaded(held, part, tmp_path):
    model, other, lost = model_in(held), model_in("int4 with zeros", 1), f"model.layers.1.mlp.experts.down_proj.{part}"
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"{lost} is missing"):
        model.load_state_dict({key: value for key, value in other.state_dict().items() if key != lost})
    assert_holds(model, before)

    other.save_pretrained(tmp_path)
    write_shards(tmp_path, {key: value for key, value in read_shards(tmp_path).items() if key != lost})
    (tmp_path / "model.safetensors").unlink()
    for load in (load_quantized, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match=f"{lost} is missing"):
            load(tmp_path)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_quantised_experts_run_whatever_the_model_is_set_to(implementation):
    model = model_in("int4")
    expected = logits(model)
    model.set_experts_implementation(implementation)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    model.dequantize()
    assert experts(model, 0).config is model.config is model.model.config
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["quantize", "load"])
def test_a_model_that_shares_the_config_is_left_alone(change):
    config = tiny_config("qwen3_moe", **sizes("qwen3_moe"))
    model, twin = (AutoModelForCausalLM.from_config(config, experts_implementation="eager") for _ in range(2))
    before = config.to_dict()
    if change == "quantize":
        quantize_experts(model, "int4", progress=False)
    else:
        model.load_state_dict(model_in("int4").state_dict())
    assert (twin.config.to_dict(), twin.config._experts_implementation) == (before, "eager")
    assert model.config is model.model.config is model.model.layers[0].self_attn.config
    assert model.config._experts_implementation == "moe_hal"


@pytest.mark.parametrize("way", ["dequantize", "load"])
@pytest.mark.parametrize("saved", [False, True])
def test_floats_come_back_in_the_model_s_type_and_as_frozen_as_they_were(way, saved, tmp_path):
    model = model_in()
    experts(model, 0).down_proj.requires_grad_(False)
    quantize_experts(model, "int4", progress=False)
    if saved:
        model.save_pretrained(tmp_path)
    model.bfloat16()
    model.dequantize() if way == "dequantize" else model.load_state_dict(model_in().state_dict())
    assert [p.requires_grad for p in experts(model, 0).parameters()] == [True, False]
    assert logits(model).dtype == torch.bfloat16
    assert list(expert_bytes(model)) == ["bfloat16"]
    assert list(expert_bytes(quantize_experts(model, "fp8", progress=False))) == ["fp8"]


@pytest.mark.parametrize("change", ["quantize", "load"])
@pytest.mark.parametrize("wrapper", PARAMETRIZATIONS)
def test_one_parametrized_weight_keeps_all_as_they_are(wrapper, change):
    model = model_in()
    PARAMETRIZATIONS[wrapper](experts(model, 1), "down_proj")
    before, other = snapshot(model), model_in("int4", 1).state_dict()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj is parametrized"):
        quantize_experts(model, "int4") if change == "quantize" else model.load_state_dict(other)
    assert_holds(model, before)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("tie", ["weight", "declared weight", "module"])
def test_tied_experts_stay_tied_and_can_be_saved(tie, tmp_path):
    model = model_in()
    if tie == "module":
        model.model.layers[1].mlp.experts = experts(model, 0)
    else:
        experts(model, 1).down_proj = experts(model, 0).down_proj
    if tie == "declared weight":
        model._tied_weights_keys = {"model.layers.1.mlp.experts.down_proj": "model.layers.0.mlp.experts.down_proj"}
    floats = snapshot(model)
    quantize_experts(model, "int4", progress=False).save_pretrained(tmp_path)
    assert experts(model, 0).down_proj is experts(model, 1).down_proj
    assert torch.equal(logits(load_quantized(tmp_path)), logits(model))
    for change in (torch.nn.Module.float, type(model).dequantize):
        changed = change(copy.deepcopy(model))
        assert experts(changed, 0).down_proj is experts(changed, 1).down_proj
    model.load_state_dict(floats)
    assert experts(model, 0).down_proj is experts(model, 1).down_proj


def test_experts_that_are_tied_to_something_else_are_refused():
    model = model_in()
    model.lm_head.extra = experts(model, 1).down_proj
    with pytest.raises(ValueError, match=r"down_proj is tied to lm_head\.extra"):
        quantize_experts(model, "int4")
    assert list(expert_bytes(model)) == ["float32"]


@pytest.mark.parametrize("low_memory", [False, True])
def test_an_interrupt_changes_nothing_unless_floats_are_freed_on_the_way(low_memory, monkeypatch, tmp_path):
    model, rounded = model_in(), []
    before, first = snapshot(model), weakref.ref(experts(model, 0).gate_up_proj)

    def interrupted(weight, *arguments, **options):
        rounded.extend([] if weight.is_meta else [first() is None])
        if len(rounded) == 4:
            raise KeyboardInterrupt
        return quantize(weight, *arguments, **options)

    monkeypatch.setattr(quantize_model, "quantize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize_experts(model, "int4", progress=False, low_memory=low_memory)
    assert rounded == [False, *[low_memory] * 3]
    if not low_memory:
        assert_holds(model, before)
    model.save_pretrained(tmp_path)
    assert_holds(AutoModelForCausalLM.from_pretrained(tmp_path), model.state_dict())


FREEZERS = {
    "lora": lambda model: get_peft_model(model, LoraConfig(target_modules=["q_proj"])),
    "prompt": lambda model: get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    "kbit": prepare_model_for_kbit_training,
    "torch": lambda model: model.requires_grad_(False),
}


@pytest.mark.parametrize("freezer", FREEZERS)
def test_a_model_that_was_frozen_while_quantised_stays_frozen(freezer):
    FREEZERS[freezer](model := model_in("int4"))
    assert not [
        key for key, value in model.dequantize().named_parameters() if value.requires_grad and "lora" not in key
    ]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("held", ["float32", "int4"])
def test_quantised_experts_take_the_type_that_a_load_gives_the_model(held, assign):
    model = model_in(held)
    model.load_state_dict(model_in("int4", 1).bfloat16().state_dict(), assign=assign)
    assert {each.dtype for each in model.dequantize().parameters()} == {torch.bfloat16 if assign else torch.float32}
