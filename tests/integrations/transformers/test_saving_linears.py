"""Saving and loading models whose dense layers are quantised."""

import json
from types import SimpleNamespace

import pytest
import torch
from dense_twins import assert_same_logits, coded, logits, rounded
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, token_ids
from transformers import AutoModel, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.trainer_utils import load_sharded_checkpoint

from moe_hal.integrations.transformers import load_quantized, quantize_experts, replace_linears
from moe_hal.integrations.transformers.checkpoints import load_whole

BIASED = {"attention_bias": True}


@pytest.mark.parametrize(
    ("family", "tied", "experts"),
    [("granite", True, None), ("gpt_oss", False, "fp8"), ("deepseek_v3", False, None), ("nemotron_h", False, "int8")],
)
def test_a_folder_gives_the_same_model(family, tied, experts, tmp_path):
    model = rounded(family, tied=tied)
    if experts:
        quantize_experts(model, experts, progress=False)
    model.save_pretrained(tmp_path)
    assert ("lm_head.weight.codes" in load_file(tmp_path / "model.safetensors")) != tied
    for loaded in (load_whole(AutoModelForCausalLM, tmp_path), load_quantized(tmp_path)):
        assert coded(loaded) == coded(model)
        assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
        assert loaded.all_tied_weights_keys == model.all_tied_weights_keys
        assert_same_logits(loaded, model)
    loaded.dequantize().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize("tied", [False, True])
def test_a_body_loads_from_the_whole_models_folder(tied, tmp_path):
    model = rounded(tied=tied)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(token_ids())[0], model.model(token_ids())[0])


def test_tied_codes_take_the_type_that_is_asked_for(tmp_path):
    model = rounded(tied=True)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert logits(loaded).dtype == loaded.lm_head.weight.dtype == torch.bfloat16


def test_another_librarys_config_stays_and_cannot_describe_our_codes(tmp_path):
    model, theirs = tiny_model("granite"), FineGrainedFP8Config()
    model.hf_quantizer, model.config.quantization_config = SimpleNamespace(quantization_config=theirs), theirs
    assert replace_linears(model, "int8", progress=False).config.quantization_config is theirs
    with pytest.raises(ValueError, match="a config can name only one"):
        model.save_pretrained(tmp_path)


def test_a_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    model = tiny_model("nemotron_h")
    replace_linears(model.model.layers[0].mixer.out_proj, "int8", progress=False)  # Its parent reads the weight.
    with pytest.raises(ValueError, match="needs it as floats"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tied", [False, True])
def test_layers_that_a_device_map_offloads_still_run(tied, tmp_path):
    pytest.importorskip("accelerate")
    model = rounded(tied=tied, **BIASED)
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk", "lm_head": "disk"}, "offload_folder": tmp_path}
    for load in (AutoModelForCausalLM.from_pretrained, load_quantized):
        assert_same_logits(load(tmp_path / "model", **options), model)


def test_without_moe_hal_the_folder_is_refused(tmp_path):
    rounded(tied=True).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"] == {"quant_method": "moe_hal"}
    config["quantization_config"]["quant_method"] = "not installed"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("part", ["layout", "codes", "scale"])
def test_a_missing_entry_is_named(part, tmp_path):
    rounded().save_pretrained(tmp_path)
    tensors = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    del tensors[f"lm_head.weight.{part}"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"lm_head.weight.{part} is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_state_dict_loads_in_both_directions_and_keeps_the_tie():
    source, floats = rounded(tied=True, **BIASED), tiny_model("granite", seed=1, tie_word_embeddings=True, **BIASED)
    model = tiny_model("granite", seed=2, tie_word_embeddings=True, **BIASED)
    for each in (source, floats):
        model.load_state_dict(each.state_dict())
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert hasattr(model.config, "quantization_config") == (each is source)
        assert_same_logits(model, each)
    assert list(model.state_dict()) == list(floats.state_dict())


def test_a_bad_entry_stops_a_load_before_any_change():
    model, state_dict = tiny_model("granite", seed=1), rounded().state_dict()
    before, state_dict["lm_head.weight.codes"] = logits(model), state_dict["lm_head.weight.codes"][:, :5]
    with pytest.raises(ValueError, match=r"lm_head\.weight"):
        model.load_state_dict(state_dict)
    assert torch.equal(logits(model), before)


def test_trainer_resumes_from_shards_that_have_the_tied_weight_once(tmp_path):
    source, model = rounded(tied=True), tiny_model("granite", seed=1, tie_word_embeddings=True)
    source.save_pretrained(tmp_path, max_shard_size="30KB")
    load_sharded_checkpoint(model, tmp_path, strict=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, source)
