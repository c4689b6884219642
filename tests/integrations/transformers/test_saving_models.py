"""Whatever happens to a save, its folder holds one whole checkpoint, and a config that says which kind."""

import itertools
import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from part_wrappers import WRAPPERS
from quantized_checkpoints import edit_config, sizes, write_checkpoint
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tiny_models import tiny_config, tiny_model, token_ids
from transformers import AutoModel, AutoModelForCausalLM
from transformers.trainer_utils import load_sharded_checkpoint
from weight_wrappers import assert_holds, snapshot

from moe_hal.integrations.transformers import expert_bytes, load_quantized, quantize_experts

SHARD_SIZES = {"whole": "1GB", "shards": "60KB"}
load = AutoModelForCausalLM.from_pretrained


def model_in(format=None, seed=0):
    model = tiny_model("qwen3_moe", seed=seed, **sizes("qwen3_moe"))
    return model if format is None else quantize_experts(model, format, progress=False)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def is_labelled(folder):
    return "quantization_config" in json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("held", "given"), [("int4", "int4"), ("int4", "mxfp4"), ("int4", None), (None, "int4")])
def test_the_state_dict_that_is_given_is_saved(held, given, tmp_path):
    model, other = model_in(held), model_in(given, 1).state_dict()
    keys, before = list(other), snapshot(model)
    model.save_pretrained(tmp_path, state_dict=other)
    assert_holds(load(tmp_path), other)
    assert (is_labelled(tmp_path), list(other)) == (given is not None, keys)
    assert_holds(model, before)
    assert hasattr(model.config, "quantization_config") == (held is not None)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda key: key.replace("1.mlp.experts.down_proj.scale", "x"), r"down_proj\.scale is missing"),
        (lambda key: f"module.{key}", "under names that Qwen3MoeForCausalLM does not have"),
    ],
)
def test_a_state_dict_that_would_not_load_is_not_saved(edit, message, tmp_path):
    model = model_in("int4")
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path, state_dict={edit(key): value for key, value in model.state_dict().items()})
    assert not contents(tmp_path)


@pytest.mark.parametrize(("old", "new"), [(None, "int4"), ("int4", None), ("int4", "mxfp4")])
@pytest.mark.parametrize(("old_size", "new_size"), list(itertools.product(SHARD_SIZES.values(), repeat=2)))
def test_saving_over_a_checkpoint_leaves_none_of_it(old, new, old_size, new_size, tmp_path):
    model_in(old).save_pretrained(tmp_path / "used", max_shard_size=old_size)
    for folder in ("used", "fresh"):
        model_in(new, 1).save_pretrained(tmp_path / folder, max_shard_size=new_size)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")


def test_saving_over_another_library_s_shards_keeps_the_other_files(tmp_path):
    folder, _ = write_checkpoint(tmp_path, "qwen3_moe", "gptq")
    model, kept = load_quantized(folder), {name for name in contents(folder) if not name.startswith("model")}
    model.save_pretrained(folder)
    assert set(contents(folder)) == kept | {"model.safetensors"}
    assert_holds(load(folder), model.state_dict())


@contextmanager
def files_limited_to(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", SHARD_SIZES.values())
@pytest.mark.parametrize("old", [None, "int4"])
def test_a_write_that_fails_leaves_the_folder_as_it_was(old, size, tmp_path, capsys):
    model_in(old).save_pretrained(tmp_path, max_shard_size=size)
    model, before = load(tmp_path), contents(tmp_path)
    model.dequantize() if old else quantize_experts(model, "int4", progress=False)
    with files_limited_to(20_000), pytest.raises((OSError, SafetensorError), match="too large"):
        model.save_pretrained(tmp_path, max_shard_size=size)
    assert contents(tmp_path) == before


def held_in(folder, *candidates):
    found = load(folder).state_dict()
    alike = (state for state in candidates if state.keys() == found.keys())
    return any(all(torch.equal(found[key], state[key]) for key in state) for state in alike)


@pytest.mark.parametrize(("old", "new"), [(None, "int4"), ("int4", None), ("int4", "int4")])
@pytest.mark.parametrize(("old_size", "new_size"), [("1GB", "200KB"), ("200KB", "1GB"), ("120KB", "120KB")])
def test_the_folder_loads_wherever_a_save_is_killed_or_fails(old, new, old_size, new_size, tmp_path, monkeypatch):
    first, second = model_in(old), model_in(new, 1)
    first.save_pretrained(tmp_path / "old", max_shard_size=old_size)
    for failing in itertools.count():
        folder, steps = shutil.copytree(tmp_path / "old", tmp_path / str(failing)), itertools.count()
        killed = tmp_path / f"killed {failing}"

        def interrupting(action, failing=failing, steps=steps, folder=folder, killed=killed):
            def step(*arguments, **options):
                if next(steps) == failing:
                    shutil.copytree(folder, killed)
                    raise KeyboardInterrupt
                return action(*arguments, **options)

            return step

        with monkeypatch.context() as patches:
            for owner, name in ((Path, "replace"), (Path, "unlink"), (os, "link")):
                patches.setattr(owner, name, interrupting(getattr(owner, name)))
            try:
                second.save_pretrained(folder, max_shard_size=new_size)
            except KeyboardInterrupt:
                pass
            else:
                break
        assert held_in(killed, first.state_dict(), second.state_dict())
        assert held_in(folder, first.state_dict(), second.state_dict())
        model_in("fp8").save_pretrained(killed)
        assert [file.name for file in killed.glob("*.safetensors*")] == ["model.safetensors"]
    assert failing > 2
    assert held_in(folder, second.state_dict())


def test_shards_keep_other_names_where_there_are_no_links(tmp_path, monkeypatch):
    def unsupported(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", unsupported)
    for seed in range(3):
        model_in("int4", seed).save_pretrained(tmp_path, max_shard_size="60KB")
    assert_holds(load(tmp_path), model_in("int4", 2).state_dict())
    named = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values()
    assert {file.name for file in tmp_path.glob("*.safetensors")} == set(named)


@pytest.mark.parametrize("built", ["before", "after"])
def test_a_float_model_with_a_quantised_one_s_config_is_saved_as_floats(built, tmp_path):
    model = AutoModelForCausalLM.from_config(tiny_config("qwen3_moe", **sizes("qwen3_moe")))
    twin = AutoModelForCausalLM.from_config(model.config)
    quantize_experts(model, "int4", progress=False)
    twin = twin if built == "before" else AutoModelForCausalLM.from_config(model.config)
    for each, format in ((twin, "float32"), (model, "int4")):
        each.save_pretrained(tmp_path)
        assert is_labelled(tmp_path) == (format == "int4")
        assert_holds(load(tmp_path), each.state_dict())


def test_floats_load_under_a_config_that_names_moe_hal(tmp_path):
    model_in().save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "moe_hal"})
    for model in (load(tmp_path), load_quantized(tmp_path)):
        assert_holds(model, model_in().state_dict())
        assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(("default", "variant"), [(None, "int4"), ("int4", None)])
def test_variants_live_side_by_side(default, variant, tmp_path):
    model_in(default).save_pretrained(tmp_path, max_shard_size="60KB")
    model_in(variant, 1).save_pretrained(tmp_path, variant="other", max_shard_size="60KB")
    assert_holds(load(tmp_path), model_in(default).state_dict())
    assert_holds(load(tmp_path, variant="other"), model_in(variant, 1).state_dict())


def test_a_body_is_saved_and_loaded_by_itself(tmp_path):
    model = model_in("int4")
    model.model.save_pretrained(tmp_path)
    body = AutoModel.from_pretrained(tmp_path)
    assert_holds(body, model.model.state_dict())
    assert_holds(load(tmp_path).model, model.model.state_dict())
    assert list(expert_bytes(quantize_experts(body.dequantize(), "fp8", progress=False))) == ["fp8"]


def test_dequantize_follows_a_save(tmp_path):
    model = model_in("int4")
    model.save_pretrained(tmp_path)
    for each, dtype in ((model, torch.float32), (load(tmp_path, dtype=torch.bfloat16), torch.bfloat16)):
        assert {parameter.dtype for parameter in each.dequantize().parameters()} == {dtype}


def test_quantised_experts_run_in_a_model_that_is_offloaded_to_disk(tmp_path):
    model = model_in("int4")
    model.save_pretrained(tmp_path / "saved")
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    loaded = load(tmp_path / "saved", device_map=places, offload_folder=tmp_path / "offloaded")
    assert torch.equal(loaded(token_ids()).logits, model(token_ids()).logits)


@pytest.mark.parametrize("size", ["1KB", "60KB"])
@pytest.mark.parametrize("held", [None, "int4", "mxfp4"])
def test_shards_load_one_by_one(held, size, tmp_path):
    model, other = model_in(held), model_in("int4", 1)
    other.save_pretrained(tmp_path, max_shard_size=size)
    load_sharded_checkpoint(model, tmp_path, strict=False)
    assert_holds(model, other.state_dict())
    assert torch.equal(model(token_ids()).logits, other(token_ids()).logits)


def test_a_damaged_shard_is_refused_before_any_loads(tmp_path):
    model, key = model_in("int4"), "model.layers.1.mlp.experts.down_proj.scale"
    model_in("int4", 1).save_pretrained(tmp_path, max_shard_size="20KB")
    for file in tmp_path.glob("*.safetensors"):
        save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != key}, file)
    with pytest.raises(ValueError, match=r"down_proj\.scale is missing"):
        load_sharded_checkpoint(model, tmp_path, strict=False)
    assert_holds(model, model_in("int4").state_dict())


@pytest.mark.parametrize("part", ["mlp", "experts", "self_attn"])
@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_model_with_wrapped_parts_is_saved_without_the_wrappers(format, wrapper, part, tmp_path):
    model_in("int4").save_pretrained(tmp_path)
    WRAPPERS[wrapper](model_in(format, 1), part).save_pretrained(tmp_path)
    assert_holds(load(tmp_path), model_in(format, 1).state_dict())


@pytest.mark.parametrize("fault", ["wrapper", "empty state_dict", "lost layer"])
def test_a_checkpoint_that_would_lack_experts_does_not_replace_a_good_one(fault, tmp_path):
    model = model_in("int4")
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    if fault == "wrapper":
        WRAPPERS["opaque"](model, "mlp")
    elif fault == "lost layer":
        del model.model.layers[1]
    with pytest.raises(ValueError, match=r"would lack model\.layers\.\d\.mlp\.experts"):
        model.save_pretrained(tmp_path, state_dict={} if fault == "empty state_dict" else None)
    assert contents(tmp_path) == before
