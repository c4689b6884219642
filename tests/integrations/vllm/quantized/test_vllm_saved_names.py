import pytest
from transformers import LlavaConfig, MixtralConfig

from moe_hal.integrations.vllm.quantized.saved_names import published_names


def test_a_router_gets_its_published_name():
    assert published_names(MixtralConfig())("model.layers.0.mlp.gate.weight") == (
        "model.layers.0.block_sparse_moe.gate.weight"
    )


@pytest.mark.parametrize(
    "name",
    ["lm_head.weight", "model.language_model.layers.0.{}.gate.weight", "model.vision_tower.layers.0.mlp.fc1.weight"],
)
def test_only_the_text_model_inside_a_wrapper_is_renamed(name):
    config = LlavaConfig(text_config=MixtralConfig(), architectures=["LlavaForConditionalGeneration"])
    assert published_names(config)(name.format("mlp")) == name.format("block_sparse_moe")
