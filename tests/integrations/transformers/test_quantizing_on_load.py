"""`MoeHalConfig`, beside loading floats and quantising them afterwards."""

import copy
import json
import shutil
import weakref
from importlib import import_module

import pytest
import torch
from adapters import adapted
from quantized_checkpoints import (
    LAYOUTS,
    edit_config,
    fused_projections,
    quantize_folder,
    read_shards,
    sizes,
    write_shards,
)
from safetensors.torch import save_file
from tiny_models import ADOPTED_FAMILIES, FAMILIES, save_tiny_model, tiny_model, token_ids, vision_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, Qwen3MoeForCausalLM

from moe_hal.integrations.transformers import (
    MoeHalConfig,
    dense_bytes,
    expert_bytes,
    load_quantized,
    quantize_experts,
    replace_linears,
)
from moe_hal.integrations.transformers.checkpoint_writing import write_quantized

UP = "model.layers.1.mlp.experts.5.up_proj.weight"
pytestmark = pytest.mark.filterwarnings("ignore:replace_linears does not round")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    save_tiny_model(folder, **sizes("qwen3_moe"))
    return folder


def copied(saved, folder, edit=lambda tensors: None):
    """In two shards, which part each gate from its up."""
    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    edit(tensors := read_shards(saved))
    write_shards(folder, tensors)
    return folder


def logits(model):
    with torch.no_grad():
        return model(token_ids()).logits


def assert_same(model, expected):
    found, wanted = model.state_dict(), expected.state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert [type(module) for module in model.modules()] == [type(module) for module in expected.modules()]
    assert model.config.to_dict() == expected.config.to_dict()
    assert torch.equal(logits(model), logits(expected))


def both_ways(folder, config, kind=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    expected = kind.from_pretrained(folder, **options)
    if config.format:
        quantize_experts(expected, **config.experts_recipe, progress=False)
    if config.dense:
        replace_linears(expected, **config.dense_options, progress=False)
    torch.manual_seed(0)
    model, report = kind.from_pretrained(folder, quantization_config=config, output_loading_info=True, **options)
    assert not any("experts" in key or "_proj" in key for keys in report.values() for key in keys)
    return model, expected


@pytest.mark.parametrize("family", [*FAMILIES, *ADOPTED_FAMILIES])
def test_every_layout_gives_the_same_bits(family, tmp_path):
    tiny_model(family, **sizes(family) if family in FAMILIES else {}).save_pretrained(tmp_path, max_shard_size="200KB")
    assert_same(*both_ways(tmp_path, MoeHalConfig("int8", dense="fp8"), dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (MoeHalConfig("int4", group_size=-1, zero_points=True), torch.float16),
        (MoeHalConfig("nvfp4", dense={"format": "int4", "zero_points": True, "exclude": ["layers.0"]}), "auto"),
        (MoeHalConfig("fp8", group_size=40, dense="mxfp4"), torch.bfloat16),
        (MoeHalConfig(dense="int8"), "auto"),
    ],
)
def test_every_format_and_option_gives_the_same_bits(config, dtype, saved, tmp_path):
    assert_same(*both_ways(copied(saved, tmp_path), config, dtype=dtype))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("head", ["left out", "repeated", "different"])
def test_a_tied_head(head, tied, saved, tmp_path):
    def edit(tensors):
        if head == "left out":
            del tensors["lm_head.weight"]
        elif head == "repeated":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    edit_config(copied(saved, tmp_path, edit), tie_word_embeddings=True)
    model, expected = both_ways(tmp_path, MoeHalConfig(dense="int8", tied=tied))
    assert_same(model, expected)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")


def test_a_new_head_is_made_as_transformers_would_make_it_and_can_be_trained(saved):
    config = MoeHalConfig("int8", dense="int8")
    model, expected = both_ways(saved, config, AutoModelForSequenceClassification, pad_token_id=0)
    assert_same(model, expected)
    assert dict(model.named_parameters())["score.weight"].requires_grad
    assert list(dense_bytes(model.model)) == ["int8"]


def test_a_recipe_in_a_models_config_does_not_pass_for_codes(saved, tmp_path):
    config = AutoConfig.from_pretrained(saved)
    config.quantization_config = MoeHalConfig("int4")
    config.save_pretrained(folder := copied(saved, tmp_path / "floats"))
    other = {"quantization_config": MoeHalConfig("int8")}
    for options, format in [({}, "int4"), ({"config": config}, "int4"), (other, "int8")]:
        assert list(expert_bytes(AutoModelForCausalLM.from_pretrained(folder, **options))) == [format]
    assert config.quantization_config.format == "int4"
    assert list(
        expert_bytes(write_quantized(str(folder), tmp_path / "out", {"format": "fp8"}, None, None, None, 10**9))
    ) == ["fp8"]
    with pytest.raises(ValueError, match="a MoeHalConfig of its own"):
        Qwen3MoeForCausalLM.from_pretrained(folder, **other)


def test_an_fp8_group_may_be_wider_than_any_row(saved):
    assert_same(*both_ways(saved, MoeHalConfig("fp8", group_size=10**30)))


def test_an_adapter_is_not_taken_for_a_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="is an adapter; name its base model"):
        load_quantized(tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_vision_wrappers(kind, tmp_path):
    model = vision_model(kind)
    model.save_pretrained(tmp_path)
    if kind == "qwen3_vl_moe":  # As it is published: fused, and the other way round.
        turned = {key: each.mT.contiguous() if ".experts." in key else each for key, each in model.state_dict().items()}
        save_file(turned, tmp_path / "model.safetensors")
    for loader in (type(model), AutoModelForCausalLM)[: 1 + (kind == "qwen3_5_moe")]:
        assert_same(*both_ways(tmp_path, MoeHalConfig("int8", dense="int8"), loader))


def test_projections_that_transformers_splits(tmp_path):
    model = tiny_model("qwen3_moe", **sizes("qwen3_moe"), num_key_value_heads=4)
    with fused_projections(model, tmp_path):
        assert_same(*both_ways(tmp_path, MoeHalConfig("int8", dense="int8")))
        assert_same(*both_ways(tmp_path, MoeHalConfig(dense={"format": "int8", "exclude": ["v_proj"]})))


def test_the_model_saves_trains_adapters_and_dequantizes_alike(saved, tmp_path):
    models = both_ways(saved, MoeHalConfig("int4", dense="int8"))
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()
    assert torch.equal(logits(load_quantized(tmp_path / "a")), logits(models[1]))

    def gradients(model):
        model = adapted(copy.deepcopy(model))
        model(token_ids(), labels=token_ids()).loss.backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    found, expected = map(gradients, models)
    assert found and all(gradient.any() for gradient in found.values())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    assert_same(*(model.dequantize().to(torch.bfloat16) for model in models))
    assert all(parameter.requires_grad for parameter in models[0].parameters())
    models[0].save_pretrained(tmp_path / "floats")
    assert read_shards(tmp_path / "floats").keys() == read_shards(saved).keys()


def test_an_adapter_s_folder_loads_its_base_model_quantised(saved, tmp_path):
    config = MoeHalConfig("int8")
    expected = adapted(AutoModelForCausalLM.from_pretrained(saved, quantization_config=config))
    expected.save_pretrained(tmp_path)
    model = Qwen3MoeForCausalLM.from_pretrained(tmp_path, quantization_config=config.to_dict())
    assert list(expert_bytes(model)) == ["int8"]
    torch.testing.assert_close(logits(model), logits(expected))


def test_a_revision_and_a_subfolder_of_the_hub(saved, tmp_path):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    shutil.copytree(saved, repository / "snapshots" / commit / "inner")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    hub = {"revision": "v2", "subfolder": "inner", "cache_dir": tmp_path, "local_files_only": True}
    assert_same(*both_ways("someone/model", MoeHalConfig("int8"), Qwen3MoeForCausalLM, **hub))


@pytest.mark.parametrize("tied", [False, True])
def test_device_maps(tied, saved, tmp_path):
    folder = copied(saved, tmp_path / "model", lambda tensors: tied and tensors.pop("lm_head.weight"))
    edit_config(folder, tie_word_embeddings=tied)
    config = MoeHalConfig("int8", dense="int8", tied=tied)

    def load(device_map, **options):
        return AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map=device_map, offload_folder=tmp_path / "disk", **options
        )

    plain = load("cpu")
    model = load({"": "disk"})
    assert model.model.norm.weight.is_meta
    assert not model.model.layers[0].mlp.experts.down_proj.codes.untyped_storage().resizable()  # It is mapped.
    assert torch.equal(logits(model), logits(plain))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_quantized(tmp_path / "saved")), logits(plain))

    size = sum(tensor.nbytes for tensor in plain.state_dict().values())
    for memory, devices in [(2 * size, {"cpu"}), (size - 20_000, {"cpu", "disk"})]:
        model = load("auto", max_memory={"cpu": memory})
        assert set(getattr(model, "hf_device_map", {"": "cpu"}).values()) == devices
        assert torch.equal(logits(model), logits(plain))


@pytest.mark.parametrize("progress", [False, True])
def test_progress(progress, saved, capsys):
    AutoModelForCausalLM.from_pretrained(saved, quantization_config=MoeHalConfig("int8", progress=progress))
    assert ("Quantising" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a format"),
        ({"format": "int3"}, "for the experts, format must be one of"),
        ({"format": "mxfp4", "zero_points": True}, "only int4 has zero points"),
        ({"format": "int4", "group_size": "32"}, "group_size must be an int"),
        ({"format": "int4", "group_size": 0}, "group_size must be"),
        ({"format": "int4", "dense": "bf16"}, "for dense, format must be one of"),
        ({"format": "int4", "dense": {"format": "int8", "bits": 8}}, "dense must have 'format'"),
        ({"format": "int4", "tied": True}, "needs dense="),
        ({"dense": "int4", "group_size": 64}, "are the experts'"),
        ({"format": "int4", "bits": 4}, "bits"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MoeHalConfig(**options)


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, Qwen3MoeForCausalLM])
def test_what_the_config_shows_is_refused_with_no_weights_at_hand(kind, saved, tmp_path):
    def refuses(message, config=None, **options):
        with pytest.raises(ValueError, match=message):
            kind.from_pretrained(tmp_path, quantization_config=config or MoeHalConfig("int4"), **options)

    shutil.copy(saved / "config.json", tmp_path)
    refuses("gate_up_proj: group_size must be 32 or -1", MoeHalConfig("int4", group_size=64))
    refuses("names no module", MoeHalConfig(dense={"format": "int8", "exclude": ["head"]}))
    refuses("pass an offload_folder", device_map={"": "disk"})
    refuses("use load_sharded", tp_plan="auto")
    for method in ("moe_hal", "fp8", "unheard of"):
        edit_config(tmp_path, quantization_config={"quant_method": method})
        refuses("quantised already")
    edit_config(tmp_path, quantization_config=None, mlp_only_layers=[0, 1])
    refuses("no experts that moe_hal can serve")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    refuses("quantised already")


def spoiling(key, value):
    return lambda tensors: tensors[key][3, 7:].fill_(value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (spoiling(UP, torch.nan), rf"{UP}\[3, 7\] is nan"),
        (spoiling("lm_head.weight", -torch.inf), r"lm_head.weight\[3, 7\] is -inf"),
        (spoiling(UP, 1e5), rf"{UP}\[3, 7\] is 100000.0; only numbers that are finite in float16"),
        (lambda tensors: tensors.pop(UP), "tensors for model.layers.1.mlp.experts.gate_up_proj.* are incomplete"),
        (lambda tensors: tensors.pop(UP.replace("up", "down")), r"down_proj has shape \[7, 32, 96\]"),
        (lambda tensors: [tensors.pop(key) for key in list(tensors) if "down" in key], "lacks model.layers.0.*down"),
        (lambda tensors: tensors.update({UP: tensors[UP][1:]}), "do not fit together"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}), f"{UP} holds .* codes"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(edit, message, saved, tmp_path):
    config = MoeHalConfig("int8", dense="int8")
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(copied(saved, tmp_path, edit), quantization_config=config, dtype="float16")


class Allocations(TorchDispatchMode):
    """The most bytes that were ever in the CPU's tensors at once, less those that are mapped from files."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves(result):
            storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) and tensor.is_cpu else None
            if storage is not None and storage.resizable() and storage not in self.live:
                self.live.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize("way", ["config", "command", "conversion"])
def test_the_peak_is_within_the_result_and_one_layer_s_floats(way, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # Another thread's tensors would not be counted.
    # The search takes a few rows at a time, but at this size those would be a whole matrix.
    monkeypatch.setattr(import_module("moe_hal.weights.quantize"), "_ELEMENTS_FOR_A_THREAD", 2**12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    shape = {"hidden_size": 64, "head_dim": 64, "num_experts": 24, "moe_intermediate_size": 32, "num_hidden_layers": 3}
    folder = tmp_path / "twin"
    floats = tiny_model("qwen3_moe", **shape, vocab_size=64)
    floats.save_pretrained(folder)
    if way == "conversion":
        folder, _ = quantize_folder(tmp_path, *LAYOUTS["awq"])
    recipes = (None, None) if way == "conversion" else ({"format": "int4"}, {"format": "int4"})
    with Allocations() as allocations:
        if way == "config":
            config = MoeHalConfig("int4", dense="int4")
            model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16)
        else:
            model = write_quantized(str(folder), tmp_path / "result", *recipes, torch.bfloat16, None, 10**9)
    assert "int4" in dense_bytes(model)
    result = sum(tensor.nbytes for tensor in model.state_dict().values())
    layer = 2 * sum(parameter.numel() for parameter in floats.model.layers[0].parameters())
    assert result / 2 < allocations.peak <= result + layer
