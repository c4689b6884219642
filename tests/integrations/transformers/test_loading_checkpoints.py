"""`load_quantized` on the forms, names and mixtures that published checkpoints have, each beside its float twin."""

import json
import random
import re
import shutil
import warnings
from functools import partial

import pytest
import stored_forms as forms
import torch
from quantized_checkpoints import edit_config, fused_projections, quantize_folder, read_shards, write_shards
from stored_forms import by_expert, by_name, config_groups, group
from tiny_models import needs_the_pinned_transformers, tiny_config, tiny_model, token_ids
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import hub

from moe_hal.integrations.transformers import expert_bytes, load_quantized
from moe_hal.integrations.transformers.dense_layers import dense_matrices
from moe_hal.weights import foreign

SMALL = {"hidden_size": 64, "num_hidden_layers": 1}
TEXT = SMALL | {"vocab_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
ROUTED = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
VISION = {"hidden_size": 16, "intermediate_size": 16}
CONFIGS = {
    "qwen3": lambda: tiny_config("qwen3_moe", **SMALL, num_experts=3, moe_intermediate_size=128),
    "gpt_oss": lambda: tiny_config("gpt_oss", **SMALL, intermediate_size=64),
    "deepseek_v3": lambda: tiny_config("deepseek_v3", num_hidden_layers=2),
    "glm": lambda: AutoConfig.for_model(
        "glm4_moe", **ROUTED | {"moe_intermediate_size": 704}, n_routed_experts=2, first_k_dense_replace=0
    ),
    "gemma4": lambda: AutoConfig.for_model(
        "gemma4",
        text_config=TEXT
        | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 96}
        | {"intermediate_size": 64, "head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
    ),
    "deepseek_v4": lambda: AutoConfig.for_model(
        "deepseek_v4",
        **ROUTED | {"num_key_value_heads": 1, "n_routed_experts": 3, "num_hash_layers": 0, "head_dim": 32},
        q_lora_rank=32,
        o_groups=2,
        o_lora_rank=16,
        index_n_heads=2,
        index_head_dim=32,
    ),
    "qwen3_5": lambda: AutoConfig.for_model(
        "qwen3_5_moe",
        text_config=ROUTED
        | {"num_experts": 3, "shared_expert_intermediate_size": 64, "layer_types": ["full_attention"]},
        vision_config=VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    ),
}

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "int"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
LINEAR = ["Linear"]
INT4 = config_groups("pack-quantized", group(LINEAR, num_bits=4, group_size=32))
NVFP4 = config_groups("nvfp4-pack-quantized", group(LINEAR, type="float", num_bits=4, group_size=16))
FP8 = config_groups("float-quantized", group(LINEAR, type="float", num_bits=8, strategy="channel"))
deepseek_fp8 = partial(forms.fp8, block=(32, 32), ending=".scale", exponents=True)
modelopt_nvfp4 = partial(forms.nvfp4, owner="modelopt")
gptq_128 = partial(forms.gptq, size=128)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def write(originals, tmp_path):
    """Gives the checkpoint's folder and its twin's."""

    def write(family, store, settings):
        if family in ("gemma4", "deepseek_v4", "qwen3_5"):
            needs_the_pinned_transformers()
        if not (originals / family).exists():
            torch.manual_seed(0)
            config = CONFIGS[family]()
            AutoModelForCausalLM.from_config(config).save_pretrained(originals / family)
            if family == "qwen3_5":  # The text model, inside a config that has vision too.
                config.dtype = torch.float32
                config.save_pretrained(originals / family)
        shutil.copytree(originals / family, tmp_path / "twin")
        return quantize_folder(tmp_path, store, settings)

    return write


def logits(model):
    with torch.no_grad():
        return model(token_ids()).logits


def assert_like_twin(model, twin):
    expected = logits(AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager"))
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=1e-3)


def attention_formats(model):
    """Of the first layer's plain linear layers."""
    weights = [matrix for key, matrix in dense_matrices(model).items() if re.search(r"0\.self_attn\.\w+\.weight", key)]
    assert weights
    return [matrix.held.format if matrix.is_quantized else "floats" for matrix in weights]


def change(folder, edit):
    tensors = read_shards(folder)
    write_shards(folder, edit(tensors) or tensors)


CHECKPOINTS = {
    "nvfp4, ModelOpt": ("qwen3", modelopt_nvfp4, MODELOPT, "nvfp4"),
    "nvfp4, ModelOpt, transposed": ("gpt_oss", forms.turned(modelopt_nvfp4), MODELOPT, "nvfp4"),
    "nvfp4, compressed-tensors": ("qwen3", forms.nvfp4, NVFP4, "nvfp4"),
    "int8, unpacked": ("qwen3", forms.int8, config_groups("int-quantized", group(LINEAR, num_bits=8)), "int8"),
    "int8, packed": (
        "qwen3",
        partial(forms.packed, bits=8),
        config_groups("pack-quantized", group(LINEAR, num_bits=8, group_size=32)),
        "int8",
    ),
    "int8, GPTQ": ("qwen3", partial(forms.gptq, bits=8), GPTQ | {"bits": 8}, "int8"),
    "mxfp8": ("qwen3", partial(forms.mxfp8, ending="_scale_inv"), {"quant_method": "mxfp8"}, "fp8"),
    "MiniMax-M2.5's spelling": (
        "qwen3",
        partial(forms.fp8, block=(32, 32), ending="_scale_inv"),
        BLOCK_FP8 | {"fmt": "float8_e4m3fn"},
        "fp8",
    ),
    "auto-round, as GPTQ": ("qwen3", partial(forms.gptq, g_idx=False), AUTO_ROUND, "int4"),
    "auto-round, its own, with 2 and 8 bits": (
        "qwen3",
        by_name(
            partial(forms.gptq, less=0, g_idx=False, bits=2),
            down_proj=partial(forms.gptq, less=0, g_idx=False, bits=8),
        ),
        AUTO_ROUND | {"bits": 2, "packing_format": "auto_round", "extra_config": {".*down_proj": {"bits": 8}}},
        "int4 int8",
    ),
    "GLM-4.5-Air": ("glm", gptq_128, GPTQ | {"group_size": 128, "dynamic": {"-:.*lm_head": {}}}, "int4"),
    "GPTQ, finer gates": (
        "qwen3",
        by_name(gptq_128, gate_proj=forms.gptq, **{"experts.1.": forms.gptq}),
        GPTQ | {"group_size": 128, "dynamic": {r"+:.*(gate_proj|experts\.1\.)": {"group_size": 32}}},
        "int4",
    ),
    "rules that name modules another way": (
        "qwen3",
        by_name(forms.packed, down_proj=partial(forms.packed, size=64)),
        config_groups(
            "pack-quantized",
            group(LINEAR, num_bits=4, group_size=32),
            group(["re:language_model.*down_proj"], num_bits=4, group_size=64),
        ),
        "int4",
    ),
    "a config with no groups": ("qwen3", forms.fp8, config_groups("float-quantized"), "fp8"),
    "a config with no group size": (
        "qwen3",
        forms.packed,
        config_groups("pack-quantized", group(LINEAR, num_bits=4)),
        "int4",
    ),
    "Gemma 4, FP8 by expert": ("gemma4", by_expert(forms.fp8), FP8, "fp8"),
    "Gemma 4, fused int4": ("gemma4", partial(forms.packed, shape=False), INT4, "int4"),
    "DeepSeek-V4, FP8": ("deepseek_v4", deepseek_fp8, BLOCK_FP8, "fp8"),
    "DeepSeek-V4, FP4": (
        "deepseek_v4",
        by_name(deepseek_fp8, **{".experts.": partial(forms.mxfp4, owner="deepseek")}),
        BLOCK_FP8 | {"expert_dtype": "fp4"},
        "mxfp4",
    ),
}


@pytest.mark.filterwarnings("error:.*kept in floats")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_gives_its_twins_logits_and_saves(name, write, tmp_path):
    *checkpoint, formats = CHECKPOINTS[name]
    folder, twin = write(*checkpoint)
    model = load_quantized(folder)
    assert list(expert_bytes(model)) == formats.split()
    assert set(attention_formats(model)) <= {*formats.split(), "fp8"}
    assert_like_twin(model, twin)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logits(load_quantized(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(
    ("store", "settings", "formats"),
    [
        (forms.nvfp4, NVFP4, "nvfp4 " * 4),
        (partial(forms.gptq, symmetric=False), GPTQ | {"sym": False}, "int4 " * 4),
        (forms.fp8, FP8, "fp8 " * 4),
        (partial(forms.fp8, block=(32, 32), ending="_scale_inv"), BLOCK_FP8, "fp8 " * 4),
        (
            partial(forms.fp8, block=(48, 32), ending="_scale_inv"),
            BLOCK_FP8 | {"weight_block_size": [48, 32]},
            "fp8 " * 4,
        ),
        (by_name(forms.nvfp4, top_proj=forms.unchanged), NVFP4, "nvfp4 " * 3 + "floats"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*o_proj.weight is kept in floats")
def test_projections_that_transformers_splits_or_fuses_keep_their_codes(store, settings, formats, tmp_path):
    original = tiny_model("qwen3_moe", **SMALL, num_experts=3, moe_intermediate_size=32, num_key_value_heads=4)
    with fused_projections(original, tmp_path / "twin"):
        folder, twin = quantize_folder(tmp_path, store, settings)
        model = load_quantized(folder)
        assert attention_formats(model) == formats.split()
        assert_like_twin(model, twin)
        model.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(load_quantized(tmp_path / "saved")), logits(model))


def test_a_vision_wrapper_a_draft_layer_a_quantised_router_and_empty_biases(write):
    folder, twin = write("qwen3_5", by_expert(forms.gptq), GPTQ)
    floats, tensors = read_shards(twin), read_shards(folder)
    router = next(key for key in floats if key.endswith("mlp.gate.weight"))
    parts, floats[router] = forms.fp8(router, floats[router])
    tensors |= parts | {key.replace("qzeros", "bias"): torch.zeros(64) for key in tensors if key.endswith("qzeros")}
    tensors |= {
        "model.visual.merger.weight": torch.ones(2, 2),
        "mtp.layers.0.mlp.experts.0.up_proj.qweight": torch.ones(1),
    }
    write_shards(folder, tensors)
    (twin / "model.safetensors").unlink()
    write_shards(twin, floats)
    assert_like_twin(load_quantized(folder), twin)


def test_modelopt_s_settings_may_be_in_their_own_file_and_its_experts_under_vllm_s_names(write):
    folder, twin = write("gemma4", by_expert(modelopt_nvfp4), None)
    change(folder, renaming(".experts.", ".moe.experts."))
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_like_twin(load_quantized(folder), twin)


def test_kimi_k2_loads_as_deepseek_v3_and_no_code_is_run(write):
    folder, twin = write("deepseek_v3", partial(forms.fp8, block=(32, 32), ending="_scale_inv"), BLOCK_FP8)
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})
    model = load_quantized(folder)
    assert model.config.to_dict()["model_type"] == "deepseek_v3"
    assert_like_twin(model, twin)
    edit_config(folder, model_type="unheard_of")
    with pytest.raises(ValueError, match="custom code that moe_hal never runs; upgrade"):
        load_quantized(folder)


def test_stacks_with_no_common_form_stay_in_floats_which_is_said_once(write, tmp_path):
    folder, twin = write("qwen3", by_name(forms.nvfp4, **{"experts.2.": forms.unchanged}), NVFP4)
    with pytest.warns(UserWarning, match=r"gate_up_proj is kept in floats, since .*experts\.2\.gate_proj") as caught:
        model = load_quantized(folder)
    assert (len(caught), list(expert_bytes(model))) == (1, ["float32"])
    model.save_pretrained(tmp_path / "saved")
    assert_like_twin(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), twin)


def test_a_stack_is_read_with_no_model_and_no_other_tensor():
    stored = {expert: forms.nvfp4(f"{expert}.weight", torch.empty(4, 32)) for expert in "ab"}
    tensors = stored["a"][0] | stored["b"][0]
    found = foreign.find_matrices([*tensors, "elsewhere.weight"])
    stack = foreign.Stack((1, 8, 32), [[found["a.weight"]], [found["b.weight"]]])
    weight = foreign.read_stack(stack, tensors, foreign.read_settings(NVFP4), torch.float32, pytest.fail)
    torch.testing.assert_close(weight.dequantize()[0], torch.cat([stored["a"][1], stored["b"][1]]))


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        (GPTQ | {"desc_act": True}, "int4 with act-order"),
        (GPTQ | {"bits": 8, "sym": False}, "asymmetric int8"),
        (GPTQ | {"group_size": 16}, "int4 in groups of 16"),
        (GPTQ | {"group_size": 16, "dynamic": {".*attn": {"group_size": 32}}}, "int4 in groups of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ with checkpoint_format 'marlin'"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ with version 'gemv'"),
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        (INT4 | {"transform_config": {"config_groups": {"u": {}}}}, "compressed-tensors with a transform_config"),
        (INT4 | {"format": "marlin-24"}, "compressed-tensors with format 'marlin-24'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "auto-round with data_type 'mx_int'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "auto-round with rotated weights"),
    ],
)
def test_what_is_not_supported_is_refused_with_no_weights_at_hand(settings, form, write):
    folder, _ = write("qwen3", forms.gptq, settings)
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(ValueError, match=rf"cannot load model\.layers\.0\.mlp\.experts\.\S+: {form}.*quantize_experts"):
        load_quantized(folder)


UP = "model.layers.0.mlp.experts.1.up_proj."


def without(word):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if word not in key}


def editing(key, edit):
    return lambda tensors: tensors.update({key: edit(tensors.get(key))})


def renaming(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("store", "settings", "edit", "message"),
    [
        (forms.fp8, FP8, without(UP + "weight_scale"), r"1\.up_proj.*holds torch.float8_e4m3fn codes"),
        (forms.fp8, FP8, without("o_proj.weight_scale"), r"o_proj\.weight holds torch.float8_e4m3fn codes"),
        (forms.fp8, FP8, without(UP), "needs 3 experts, but the checkpoint lacks a matrix of expert 1"),
        (forms.fp8, FP8, without("down_proj"), r"lacks model\.layers\.0\.mlp\.experts\.down_proj"),
        (forms.fp8, FP8, without("model.norm"), r"lacks 1 of the model's weights, such as model\.norm"),
        (forms.fp8, FP8, renaming("experts.1.", "experts.3."), "lacks a matrix of expert 1"),
        (forms.fp8, FP8, editing(UP.replace("1", "3") + "weight", lambda _: torch.ones(1)), "no place for"),
        (forms.fp8, FP8, editing(UP + "weight", torch.Tensor.bfloat16), "cast to another type"),
        (forms.fp8, FP8, editing(UP + "weight_scale", lambda scale: scale / 0), "NaN or infinity"),
        (forms.fp8, FP8, editing("model.norm.weight", lambda norm: norm[1:]), r"norm\.weight has shape \[63\]"),
        (forms.fp8, FP8, editing(UP + "bias", lambda _: torch.ones(128)), "no such bias"),
        (forms.nvfp4, NVFP4, without(UP + "weight_global"), r"1\.up_proj.*weight_global_scale is missing"),
        (forms.nvfp4, NVFP4, editing(UP + "pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale beside"),
        (forms.nvfp4, NVFP4, editing(UP + "svdquant_lora_a", lambda _: torch.ones(2, 64)), "lora_a beside"),
        (partial(forms.gptq, less=0), GPTQ, without("nothing"), "those of checkpoint_format 'gptq_v2'"),
        (
            partial(forms.packed, symmetric=False),
            config_groups("pack-quantized", group(LINEAR, num_bits=4, group_size=32, symmetric=False)),
            without(UP + "weight_zero_point"),
            r"1\.up_proj.*its zero points are missing",
        ),
    ],
)
def test_an_inconsistent_checkpoint_is_refused(store, settings, edit, message, write):
    folder, _ = write("qwen3", store, settings)
    change(folder, edit)
    with pytest.raises(ValueError, match=f"{message}.*(export it again|quantize_experts)"):
        load_quantized(folder)


def test_damaged_files_and_gguf_are_refused(write, tmp_path):
    folder, _ = write("qwen3", forms.gptq, GPTQ)
    index = (folder / "model.safetensors.index.json").read_text()
    change(folder, without(UP + "g_idx"))
    (folder / "model.safetensors.index.json").write_text(index)
    shard = folder / "model-00002-of-00002.safetensors"
    for damage, message in [
        (lambda: None, r"the index lists .*1\.up_proj\.g_idx, but no shard"),
        (lambda: shard.write_bytes(shard.read_bytes()[:-9]), f"cannot read .*{shard.name}"),
        (shard.unlink, f"cannot read .*{shard.name}"),
        (lambda: edit_config(folder, quantization_config=GPTQ | {"dynamic": {"(": {}}}), "config is malformed"),
    ]:
        damage()
        with pytest.raises(ValueError, match=message):
            load_quantized(folder)
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0\xff")
    for name in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ValueError, match="reads safetensors and not GGUF"):
            load_quantized(name)


def test_every_file_comes_from_the_revision_and_the_cache_with_the_token(write, tmp_path, monkeypatch):
    folder, twin = write("qwen3", forms.fp8, FP8)
    repository, commit = tmp_path / "cache" / "models--someone--model", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    tokens, fetch = set(), hub.cached_files
    monkeypatch.setattr(hub, "cached_files", lambda *a, **given: tokens.add(given.get("token")) or fetch(*a, **given))
    model = load_quantized(
        "someone/model", revision="v2", token="t", cache_dir=repository.parent, local_files_only=True
    )
    assert tokens == {"t"}
    assert_like_twin(model, twin)


@pytest.mark.parametrize("ours", [False, True])
def test_device_maps(ours, write, tmp_path):
    store = by_name(forms.nvfp4, down_proj=forms.unchanged)
    folder, _ = write("qwen3", store, NVFP4)
    plain = load_quantized(folder, device_map="cpu")
    if ours:
        plain.save_pretrained(folder)
    split = {"model.layers": "disk", **dict.fromkeys(("model.embed_tokens", "model.norm", "lm_head"), "cpu")}
    with pytest.raises(ValueError, match="pass an offload_folder"):
        load_quantized(folder, device_map=split)
    (tmp_path / "offload").mkdir()
    (tmp_path / "offload" / "index.json").write_text("{}")  # As another model's load leaves it.
    model = load_quantized(folder, device_map=split, offload_folder=tmp_path / "offload")
    assert model.model.layers[0].self_attn.q_norm.weight.is_meta
    assert torch.equal(logits(model), logits(plain))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_quantized(tmp_path / "saved")), logits(plain))


@pytest.mark.parametrize("load", [load_quantized, AutoModelForCausalLM.from_pretrained])
def test_an_automatic_map_counts_the_experts_as_quantised(load, write, tmp_path):
    folder, _ = write("qwen3", forms.nvfp4, NVFP4)
    plain = load_quantized(folder)
    if load is not load_quantized:
        plain.save_pretrained(folder)
    size = sum(tensor.nbytes for tensor in plain.state_dict().values())
    for memory, devices in [(2 * size, {"cpu"}), (size - 20_000, {"cpu", "disk"})]:
        model = load(folder, device_map="auto", max_memory={"cpu": memory}, offload_folder=tmp_path / "disk")
        assert set(getattr(model, "hf_device_map", {"": "cpu"}).values()) == devices
        assert torch.equal(logits(model), logits(plain))


def test_our_own_scales_must_be_finite_too(write):
    folder, _ = write("qwen3", forms.nvfp4, NVFP4)
    model = load_quantized(folder)
    model.model.layers[0].mlp.experts.down_proj.factor[1] = torch.nan
    model.save_pretrained(folder)
    for load in (load_quantized, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match="down_proj: its scales hold NaN or infinity"):
            load(folder)


def compressed_form(random):
    bits, size, symmetric = random.choice([2, 4, 4, 8]), random.choice([16, 32, 64, -1]), random.random() < 0.7
    block = random.choice([None, (32, 64), (48, 32)])
    integers = {"num_bits": bits, "group_size": size, "symmetric": symmetric}
    return random.choice(
        [
            *[(partial(forms.packed, bits=bits, size=size, symmetric=symmetric), "pack-quantized", integers)] * 3,
            (partial(forms.int8, size=size), "int-quantized", {"num_bits": 8, "group_size": size}),
            (
                partial(forms.fp8, block=block),
                "float-quantized",
                {"type": "float", "num_bits": 8, "block_structure": block},
            ),
            (forms.mxfp8, "mxfp8-quantized", {"type": "float", "num_bits": 8, "group_size": 32}),
            (forms.mxfp4, "mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32}),
            (forms.nvfp4, "nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 16}),
        ]
    )


def mixture(random):
    """A form for all, and other forms or floats for some projections or experts."""
    words = ["", *random.sample(["gate_proj", "down_proj", "experts.1.", "experts.2.up", "attn"], random.randint(1, 2))]
    library, stores, rules = random.choice(["compressed-tensors", "compressed-tensors", "gptq", "modelopt"]), [], []
    for word in words:
        if library == "gptq":
            bits, size, sym = random.choice([2, 4, 4, 8]), random.choice([32, 64, 96, -1]), random.random() < 0.7
            store, rule = (
                partial(forms.gptq, bits=bits, size=size, symmetric=sym),
                {"bits": bits, "group_size": size, "sym": sym},
            )
        elif library == "modelopt":
            store, rule = random.choice([(modelopt_nvfp4, "NVFP4"), (forms.mxfp8, "MXFP8"), (forms.fp8, "FP8")])
        else:
            store, *rule = compressed_form(random)
        stores.append(forms.unchanged if word and random.random() < 0.15 else store)
        rules.append(rule)
    chosen, layers = {}, {}

    def store(key, weight):
        number = next((number for number, word in enumerate(words) if number and word in key), 0)
        chosen.setdefault(number, []).append(key.removesuffix(".weight"))
        layers[key.removesuffix(".weight")] = {"quant_algo": rules[number]}
        return stores[number](key, weight)

    def settings():
        if library == "modelopt":
            return MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        if library == "gptq":
            dynamic = {f"+:.*{re.escape(word)}": rule for word, rule in zip(words[1:], rules[1:], strict=True)}
            return GPTQ | rules[0] | {"dynamic": dynamic}
        groups = [group(names if n else LINEAR, rules[n][0], **rules[n][1]) for n, names in chosen.items()]
        return config_groups("mixed-precision", *groups)

    return store, settings


def damage(random, tensors):
    key = random.choice(sorted(key for key in tensors if "_proj" in key))
    tensor = tensors.pop(key)
    if tensor.ndim and random.random() < 0.6:
        axis = random.randrange(tensor.ndim)
        tensors[key] = tensor.narrow(axis, 0, tensor.shape[axis] // 2)


@pytest.mark.parametrize("seed", range(24))
def test_any_mixture_gives_its_twins_logits_or_a_refusal(seed, write):
    chance = random.Random(seed)
    store, settings = mixture(chance)
    folder, twin = write("qwen3", store, None)
    edit_config(folder, quantization_config=settings())
    if damaged := seed % 3 == 0:
        change(folder, partial(damage, chance))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*kept in floats")
            model = load_quantized(folder)
    except ValueError as error:
        step = "export it again|quantize_experts" if damaged else "cannot be converted exactly.*quantize_experts"
        assert re.search(rf"model\.layers\.0\..*({step})", str(error))
    else:
        assert_like_twin(model, twin)
