"""Quantised experts in transformers' models: quantising in place, saving, and loading others' checkpoints."""

import json
import subprocess
import sys
import weakref

import pytest
import torch
from quantized_checkpoints import (
    edit_config,
    read_shards,
    sizes,
    write_checkpoint,
    write_shards,
)
from tiny_models import FAMILIES, tiny_model, token_ids
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig

from moe_hal import quantize
from moe_hal.integrations.transformers import expert_bytes, load_quantized, quantize_experts, register
from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.integrations.transformers.matrices import expert_matrices


def model_of(family="qwen3_moe", **options):
    return tiny_model(family, **{**sizes(family), **options})


def logits(model):
    with torch.no_grad():
        return model(token_ids()).logits


def assert_alike(model, twin):
    torch.testing.assert_close(logits(model), logits(twin), atol=1e-3, rtol=1e-3)


def rounded_twin(family, format):
    """A float model on transformers' own experts, with the values that quantising gives."""
    twin = model_of(family)
    with torch.no_grad():
        for matrix in expert_matrices(twin).values():
            matrix.floats().copy_(quantize(matrix.floats(), format).dequantize())
    return twin


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "int8", "nvfp4"])
def test_quantizes_every_layout(family, format):
    model = quantize_experts(model_of(family), format, progress=False)
    assert list(expert_bytes(model)) == [format]
    assert_alike(model, rounded_twin(family, format))


def test_frees_the_originals_and_shows_progress(capsys):
    model = model_of(dtype=torch.bfloat16)
    originals = [weakref.ref(matrix.held) for matrix in expert_matrices(model).values()]
    before = expert_bytes(model)["bfloat16"]
    quantize_experts(model, "int4")
    assert [original() for original in originals] == [None] * 4
    assert expert_bytes(model) == {"int4": before * 4.5 / 16}
    assert "100%" in capsys.readouterr().err


def test_casts_trains_its_routers_and_compiles():
    model, twin = quantize_experts(model_of("gpt_oss"), "mxfp4", progress=False), rounded_twin("gpt_oss", "mxfp4")
    for each in (model.double().float(), twin):
        each(token_ids(), labels=token_ids()).loss.backward()
    gradients = [each.model.layers[0].mlp.router.weight.grad for each in (model, twin)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    block, x = model.model.layers[0].mlp, torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_an_error_changes_nothing():
    model = model_of(hidden_size=64)
    with pytest.raises(ValueError, match=r"down_proj: group_size must be 32 or -1"):
        quantize_experts(model, "int4", group_size=64)
    model.model.layers[1].mlp.experts.down_proj.data[5, 0, 2] = float("nan")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj\[5, 0, 2\] is nan"):
        quantize_experts(model, "int4")
    assert list(expert_bytes(model)) == ["float32"]
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: quantize_experts(model_of(), "fp8", progress=False), "quantised already"),
        (lambda: model_of().model, "pass the whole model"),
        (lambda: model_of().model.layers[0], "must be a transformers PreTrainedModel"),
        (lambda: model_of().to("meta"), "offloaded"),
        (
            lambda: AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=0)),
            "no ex",
        ),
    ],
)
def test_models_that_cannot_be_quantized(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize_experts(build(), "int4")


@pytest.mark.parametrize("family", FAMILIES)
def test_saves_and_loads_with_its_experts(family, tmp_path):
    model_of(family).save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    quantize_experts(model, "int4", zero_points=True, progress=False)
    model.save_pretrained(tmp_path / "once", max_shard_size="20KB")
    AutoModelForCausalLM.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "twice")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "twice", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(logits(loaded), logits(model))


@pytest.fixture
def saved(tmp_path):
    model = quantize_experts(model_of(), "fp8", progress=False)
    model.save_pretrained(tmp_path)
    return model


def test_the_saved_names_are_fixed(saved, tmp_path):
    """Users have such folders, so every release must read them."""
    found = {key: tuple(tensor.shape) for key, tensor in read_shards(tmp_path).items() if "0.mlp.experts.down" in key}
    assert found == {
        "model.layers.0.mlp.experts.down_proj": (0,),
        "model.layers.0.mlp.experts.down_proj.layout": (5,),
        "model.layers.0.mlp.experts.down_proj.codes": (8, 32, 96),
        "model.layers.0.mlp.experts.down_proj.scale": (8, 32, 1),
    }
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {"quant_method": "moe_hal"}


def test_a_saved_model_loads_in_another_type_or_without_its_head(saved, tmp_path):
    narrow = load_quantized(tmp_path, dtype=torch.bfloat16)
    assert (narrow.dtype, expert_bytes(narrow)) == (torch.bfloat16, expert_bytes(saved))
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), saved.model.state_dict())


def test_without_moe_hal_a_saved_model_fails_rather_than_invent_experts(saved, tmp_path):
    script = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.returncode != 0
    assert "moe_hal" in result.stderr
    assert "mismatched" in result.stderr.splitlines()[-1]


def test_a_saved_model_that_lacks_an_expert_is_refused(saved, tmp_path):
    tensors = {key: tensor for key, tensor in read_shards(tmp_path).items() if "1.mlp.experts.down" not in key}
    (tmp_path / "model.safetensors").unlink()
    write_shards(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"1\.mlp\.experts\.down_proj\.layout is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_dequantize_gives_an_ordinary_model_again(family, tmp_path):
    model = quantize_experts(model_of(family), "int4", progress=False)
    model.dequantize().save_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert list(expert_bytes(plain)) == ["float32"]
    assert_alike(plain, rounded_twin(family, "int4"))


@pytest.mark.parametrize(
    ("family", "layout", "format"),
    [
        *((family, "block-fp8", "fp8") for family in ("qwen3_moe", "deepseek_v3", "mixtral", "nemotron_h")),
        ("granite", "block-fp8", "fp8"),  # All experts in one tensor.
        ("aria", "block-fp8", "fp8"),  # And transposed.
        ("mixtral", "tensor-fp8", "fp8"),
        ("qwen3_moe", "channel-fp8", "fp8"),
        ("gpt_oss", "transposed-channel-fp8", "fp8"),
        ("gpt_oss", "mxfp4", "mxfp4"),
        ("qwen3_moe", "gptq", "int4"),
        ("mixtral", "awq", "int4"),
        ("qwen3_moe", "packed-int4", "int4"),
    ],
)
def test_loads_others_checkpoints_with_experts_still_quantized(family, layout, format, tmp_path):
    folder, twin = write_checkpoint(tmp_path, family, layout)
    edit_config(folder, "generation_config.json", eos_token_id=[7, 9], _from_model_config=False)
    model = load_quantized(folder)
    assert list(expert_bytes(model)) == [format]
    assert model.generation_config.eos_token_id == [7, 9]
    assert_alike(model, AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager"))
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logits(load_quantized(tmp_path / "saved")), logits(model))


def test_saving_over_the_folder_that_it_is_mapped_from(tmp_path):
    folder, _ = write_checkpoint(tmp_path, "gpt_oss", "mxfp4")
    expected = logits(load_quantized(folder))
    for _ in range(2):
        model = load_quantized(folder)
        model.save_pretrained(folder)
        assert torch.equal(logits(model), expected)
    assert torch.equal(logits(load_quantized(folder)), expected)


def test_experts_keep_their_order_past_nine(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES["qwen3_moe"][1], "num_experts", 12)
    folder, twin = write_checkpoint(tmp_path, "qwen3_moe", "block-fp8")
    assert_alike(load_quantized(folder), AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager"))


def test_a_layer_that_was_left_in_floats_stays_so(tmp_path):
    folder, twin = write_checkpoint(tmp_path, "qwen3_moe", "block-fp8")
    floats = {key: tensor for key, tensor in read_shards(twin).items() if ".layers.0." in key}
    write_shards(
        folder, {key: tensor for key, tensor in read_shards(folder).items() if ".layers.0." not in key} | floats
    )
    model = load_quantized(folder)
    assert list(expert_bytes(model)) == ["float32", "fp8"]
    assert_alike(model, AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager"))


def test_register_lets_quantised_experts_round_their_inputs_fused_or_in_steps():
    model = quantize_experts(model_of(), "int4", progress=False)
    register("reference")
    exact = logits(model)
    register("reference", quantize_activations=True)
    rounded = logits(model)
    assert 1e-4 < (rounded - exact).abs().median() / exact.std() < 0.1  # A few tokens change experts.
    for module in experts_modules(model):
        module.act_fn.register_forward_hook(lambda *_: None)  # It must be called, so the experts run in steps.
    torch.testing.assert_close(logits(model), rounded)
    with pytest.raises(TypeError, match="quantize_activations must be True or False"):
        register(quantize_activations="yes")
