"""A model that is set to moe_hal runs all its routed experts on it, or says which it cannot."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from op_calls import Calls
from quantized_checkpoints import write_checkpoint
from tiny_models import needs_the_pinned_transformers, tiny_config, tiny_model, token_ids
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, FineGrainedFP8Config, MixtralForCausalLM
from transformers.quantizers.auto import AutoHfQuantizer

from moe_hal import MoE
from moe_hal.integrations.transformers import expert_bytes, quantize_experts, register

# By model type: settings that give it experts, and the class that runs them.
UNSERVED = {
    "doge": ({"num_hidden_layers": 1, "is_moe": True}, "DogeCDMoE"),
    "nllb-moe": ({"encoder_layers": 4, "decoder_layers": 1, "num_experts": 2}, "NllbMoeExperts"),
    "switch_transformers": ({"num_layers": 3, "num_decoder_layers": 3}, "SwitchTransformersExperts"),
    "vitpose_backbone": ({"num_hidden_layers": 1, "num_experts": 2}, "VitPoseNaiveMoe"),
}


@pytest.fixture(autouse=True)
def registered():
    register()


def built(config, **options):
    kind = transformers.VitPoseBackbone if config.model_type == "vitpose_backbone" else AutoModel
    with torch.device("meta"):
        return getattr(kind, "from_config", getattr(kind, "_from_config", None))(config, **options)


@pytest.mark.parametrize("model_type", UNSERVED)
def test_experts_that_would_stay_off_moe_hal_are_refused_by_name(model_type):
    settings, name = UNSERVED[model_type]
    model = built(AutoConfig.for_model(model_type, **settings))
    with pytest.raises(ValueError, match=f"in {name}, .* moe_hal cannot serve it"):
        model.set_experts_implementation("moe_hal")
    with pytest.raises(ValueError, match=f"in {name}, .* moe_hal cannot serve it"):
        built(model.config, experts_implementation="moe_hal")


def test_every_family_outside_transformers_interface_is_served_or_listed():
    needs_the_pinned_transformers()
    sources = {
        path.parent.name: path.read_bytes()
        for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    }
    outside = {
        name
        for name, code in sources.items()
        if b"@use_experts_impl" not in code and b"experts" in code and re.search(rb"self\.\w*experts = ", code)
    }
    assert outside == {"llama4", "dbrx", "jetmoe", *(name.replace("-", "_") for name in UNSERVED)}


@pytest.mark.parametrize("model_type", ["llama", "doge", "vitpose_backbone"])
def test_a_dense_model_takes_the_setting(model_type):
    model = built(AutoConfig.for_model(model_type, num_hidden_layers=1), experts_implementation="moe_hal")
    model.set_experts_implementation("moe_hal")
    assert model.config._experts_implementation == "moe_hal"


def test_one_unserved_layer_among_served_ones_is_refused():
    model = tiny_model("mixtral")
    model.model.layers[1].mlp.experts = nn.ModuleList([nn.Linear(32, 32)])
    for use in (lambda: model.set_experts_implementation("moe_hal"), lambda: quantize_experts(model, "int8")):
        with pytest.raises(ValueError, match=r"runs model.layers.1.mlp.experts in ModuleList"):
            use()
    assert model.config._experts_implementation == "eager"
    assert set(expert_bytes(model)) == {"float32"}


def test_a_layer_of_moe_hals_own_is_not_refused():
    model = tiny_model("mixtral")
    model.model.layers[1].mlp = MoE(32, 24, 8, 2)
    model.set_experts_implementation("moe_hal")
    with Calls() as calls:
        model(token_ids())
    assert calls.names.count("fused_experts") == 2


def test_only_the_part_that_is_asked_must_be_served():
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 1}
    text = AutoConfig.for_model("doge", **UNSERVED["doge"][0])
    model = built(transformers.LlavaConfig(text_config=text, vision_config=vision))
    model.set_experts_implementation({"vision_config": "moe_hal"})
    for request in ("moe_hal", {"text_config": "moe_hal"}):
        with pytest.raises(ValueError, match="DogeCDMoE"):
            model.set_experts_implementation(request)


def test_a_class_whose_source_transformers_cannot_read_takes_the_setting():
    kind = type("Mine", (MixtralForCausalLM,), {"_can_set_experts_implementation": classmethod(lambda _: False)})
    model = kind(tiny_config("mixtral"))
    for implementation, count in (("moe_hal", 2), ("eager", 0)):
        model.set_experts_implementation(implementation)
        with Calls() as calls:
            model(token_ids())
        assert calls.names.count("fused_experts") == count


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_experts_that_another_quantiser_swaps_out_are_refused(family):
    def swap(model):
        AutoHfQuantizer.from_config(FineGrainedFP8Config(), pre_quantized=True).preprocess_model(model)
        return model

    message = "FP8Experts, which a quantiser has put there, .* load_quantized"
    with pytest.raises(ValueError, match=message):
        swap(tiny_model(family, "moe_hal"))
    model = swap(tiny_model(family))
    with pytest.raises(ValueError, match=message):
        model.set_experts_implementation("moe_hal")


def test_experts_that_another_quantiser_turns_into_floats_are_served(tmp_path):
    folder, _ = write_checkpoint(tmp_path, "gpt_oss", "mxfp4")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moe_hal", **options)
    with Calls() as calls:
        model(token_ids())
    assert calls.names == ["fused_experts"] * 2
