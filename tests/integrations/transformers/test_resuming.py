"""`Trainer` saves experts in the layout of their family's checkpoints, and must get them back."""

import pytest
import torch
from quantized_checkpoints import sizes
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from moe_hal.integrations.transformers import MoeHalConfig, register


@pytest.mark.parametrize(
    ("family", "recipe", "shard_size"),
    [
        ("qwen3_moe", None, "1GB"),
        ("granite", None, "1GB"),
        ("mixtral", None, "400KB"),
        ("mixtral", MoeHalConfig("int8", progress=False), "1GB"),
        ("mixtral", MoeHalConfig(dense="int8", progress=False), "1GB"),
    ],
)
def test_every_weight_comes_back(family, recipe, shard_size, tmp_path):
    def load(seed):
        tiny_model(family, seed=seed, **sizes(family)).save_pretrained(tmp_path / str(seed))
        options = {"experts_implementation": "moe_hal", "quantization_config": recipe}
        return AutoModelForCausalLM.from_pretrained(tmp_path / str(seed), **options)

    register()
    trained, fresh = load(1), load(2)
    trained.save_pretrained(tmp_path / "checkpoint", max_shard_size=shard_size)
    trainer = Trainer(fresh, TrainingArguments(tmp_path / "run", report_to=[], use_cpu=True))
    trainer._load_from_checkpoint(str(tmp_path / "checkpoint"))
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
