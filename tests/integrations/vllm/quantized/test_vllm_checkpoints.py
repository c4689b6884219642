"""Real engines on quantised checkpoints, against their float twins in transformers."""

import json
import re
import shutil

import pytest
import torch
import vllm_checkpoints as checkpoints
from quantized_checkpoints import edit_config, read_shards
from safetensors.torch import load_file, save_file
from vllm_engines import PROMPTS, JobFailedError, Run
from vllm_models import save_model

from moe_hal import quantize
from moe_hal.integrations.transformers import replace_linears
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.weights.stored_form import as_version_1

# In fp32, only the order of sums differs.
EXACT = 2e-4

thorough = pytest.mark.thorough

WORKERS = {
    "one": {},
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}


def cases(quick):
    """Each case on each set of workers. `quick` names those for which it runs without MOE_HAL_THOROUGH."""
    return [
        pytest.param(*case, options, id="-".join((*case, name)), marks=() if name in names else thorough)
        for case, names in quick.items()
        for name, options in WORKERS.items()
    ]


def serve(engines, folder, twin, **options):
    run = engines.generate(folder, dtype="float32", **options)
    assert run.errors(twin).max() < EXACT
    return run


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A layer in each of compressed-tensors' formats, one in floats, and one whose merged layers mix them."""
    formats = {rf"model\.layers\.{index}\..*_proj": name for index, name in enumerate(checkpoints.COMPRESSED)}
    formats |= {r"model\.layers\.8\..*(q|gate)_proj": "int4", r"model\.layers\.8\..*(k|up|down)_proj": "int8"}
    formats |= {r".*mlp\.gate$": "channel-fp8", "lm_head": "int4"}
    # The vocabulary needs padding, and neither the experts nor their groups divide evenly between two workers.
    sizes = {"num_hidden_layers": 9, "vocab_size": 264, "moe_intermediate_size": 352, "num_experts": 3}
    return checkpoints.write_mixed(
        tmp_path_factory.mktemp("mixed"), "qwen2_moe", formats, initializer_range=0.1, **sizes
    )


def test_every_format_of_compressed_tensors_is_held_once(engines, mixed):
    folder, twin = mixed
    job = "vllm_quantized_jobs:generate_and_measure"
    (result, size, mapped), log = engines.call(job, folder, PROMPTS, dtype="float32")
    run = Run(*result, log)
    assert run.errors(twin).max() < EXACT
    assert "9 layers of experts (3 fp8, 2 int8, 1 int4, 1 mxfp4, 1 nvfp4, 1 float32)" in run.summary
    assert "32 of 55 linear layers (12 fp8, 5 int8, 7 int4, 4 mxfp4, 4 nvfp4)" in run.summary
    assert size < 1.05 * sum(tensor.nbytes for tensor in read_shards(folder).values())
    assert not mapped


@pytest.mark.parametrize("split", ["tensor", "expert"])
def test_every_format_of_compressed_tensors_on_two_workers(engines, mixed, split):
    run = serve(engines, *mixed, **WORKERS[split])
    assert run.log.count("9 layers of experts (3 fp8, 2 int8, 1 int4, 1 mxfp4, 1 nvfp4, 1 float32)") == 2
    assert "in floats, since fp8 in groups of 40 cannot be cut to columns 32 to 64" in run.log


@pytest.mark.parametrize(
    ("kind", "layout", "format", "options"),
    cases(
        {
            ("deepseek_v3", "block-fp8", "fp8"): ["one"],
            ("gpt_oss", "mxfp4", "mxfp4"): ["one"],
            ("mixtral", "gptq", "int4"): ["one"],
            ("qwen2_moe", "awq", "int4"): ["one"],
            ("qwen2_moe", "modelopt-nvfp4", "nvfp4"): ["one"],
            ("llama4_text", "transposed-channel-fp8", "fp8"): [],
        }
    ),
)
def test_published_layouts(engines, tmp_path, kind, layout, format, options):
    sizes = {"moe_intermediate_size": 96 if format != "fp8" else 352} if kind in ("qwen2_moe", "deepseek_v3") else {}
    run = serve(engines, *checkpoints.write(tmp_path, kind, *checkpoints.LAYOUTS[layout], **sizes), **options)
    assert f"of experts ({format})" in run.log


def save_own(folder, kind, formats, dense, **sizes):
    """A folder with a layer of experts in each format, stored by turns in version 1 and 2. Gives its float twin."""
    model = save_model(
        kind, folder / "floats", num_hidden_layers=len(formats), initializer_range=0.1, vocab_size=264, **sizes
    )
    matrices = list(expert_matrices(model).values())
    for index, matrix in enumerate(matrices):
        if recipe := formats[index // 2]:
            matrix.install(quantize(matrix.floats().detach(), **recipe))
    replace_linears(model, dense, tied=True, progress=False).save_pretrained(folder)
    model.dequantize()
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("down_proj.layout")]:
        tensors[key] = torch.tensor(as_version_1(tensors[key].tolist()))
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return model


EVERY_FORMAT = [
    {"format": "int4"},
    {"format": "int4", "zero_points": True},
    {"format": "int8"},
    {"format": "fp8", "group_size": 32},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
    None,
]


@pytest.mark.parametrize(
    ("kind", "dense", "options"),
    cases(
        {
            ("granitemoe", "int4"): ["one", "tensor"],  # Its head is tied to the embedding.
            ("mixtral", "nvfp4"): ["one"],  # Its routers have another name in transformers.
            ("gpt_oss", "int8"): [],
            ("deepseek_v3", "fp8"): ["one"],  # Its shared experts are named as the routed ones are.
            ("llama4_text", "mxfp4"): [],
        }
    ),
)
def test_our_own_folders(engines, tmp_path, kind, dense, options):
    sizes = {"first_k_dense_replace": 0} if kind == "deepseek_v3" else {}
    run = serve(engines, tmp_path, save_own(tmp_path, kind, EVERY_FORMAT, dense, **sizes), **options)
    assert "7 layers of experts (2 int4, 1 int8, 1 fp8, 1 mxfp4, 1 nvfp4, 1 float32)" in run.log
    assert f"linear layers ({dense})" in run.log
    assert kind != "granitemoe" or "15 of 22 linear layers" in run.summary  # All but the routers.


def test_a_pipeline_with_float_experts_and_a_wider_head_answers_its_first_request(engines, tmp_path):
    """With `--enforce-eager`, vLLM runs nothing on a CPU before that request."""
    twin = save_own(tmp_path, "mixtral", [{"format": "int4"}, None], "int8")
    run = engines.generate(tmp_path, dtype="bfloat16", pipeline_parallel_size=2, hf_overrides={"head_dtype": "float32"})
    assert run.errors(twin).median() < 0.1


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    root, layout = tmp_path_factory.mktemp("int4"), checkpoints.LAYOUTS["compressed-int4"]
    return checkpoints.write(root, "qwen2_moe", *layout, moe_intermediate_size=32, initializer_range=0.1)


def test_activations_are_rounded_only_on_request(engines, int4):
    folder, twin = int4
    run = engines.generate(folder, dtype="float32", variables={"MOE_HAL_VLLM_QUANTIZE_ACTIVATIONS": "1"})
    assert 10 * EXACT < run.errors(twin).median() < 0.1


@thorough
def test_every_format_in_bf16_and_compiled(engines, mixed):
    folder, twin = mixed
    assert engines.generate(folder, dtype="bfloat16", enforce_eager=False).errors(twin).median() < 0.1


@thorough
def test_a_vendors_backend_serves_them(engines, int4):
    run = serve(engines, *int4, variables={"MOE_HAL_VLLM": "metax", "MOE_HAL_EMULATE": "1"})
    assert "(int4) and 8 of 13 linear layers (int4) on backend 'metax'" in run.summary


def test_other_devices_leave_dense_layers_to_vllm(engines, tmp_path):
    """Its int8 kernel rounds the activations. Without VNNI, its sums also saturate unless the codes are small."""

    def store(key, weight):
        scale = weight.abs().amax(1, keepdim=True) / 63
        codes = (weight / scale).round()
        return {key: codes.to(torch.int8), f"{key}_scale": scale}, codes * scale

    settings = checkpoints.LAYOUTS["compressed-int8"][1]
    folder, twin = checkpoints.write(tmp_path, "mixtral", store, settings, initializer_range=0.1)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"] | {"ignore": ["lm_head"]}
    settings["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    edit_config(folder, quantization_config=settings)
    job = "vllm_quantized_jobs:generate_with_vllms_dense_layers"
    result, log = engines.call(job, folder, PROMPTS, dtype="float32")
    run = Run(*result, log)
    assert "2 layers of experts (int8) and 0 of 7 linear layers" in run.summary
    assert run.errors(twin).median() < 0.1


def test_a_quantised_cache_gets_its_scales(engines, int4, tmp_path):
    folder = shutil.copytree(int4[0], tmp_path / "copy")
    scales = {"k_scale": torch.tensor(0.5), "v_scale": torch.tensor(0.25)}
    checkpoints.edit_tensors(
        folder,
        lambda tensors: tensors.update({f"model.layers.1.self_attn.{name}": each for name, each in scales.items()}),
    )
    found, _ = engines.call("vllm_quantized_jobs:cache_scales", folder, dtype="bfloat16", kv_cache_dtype="fp8")
    assert found == [(1, 1), (0.5, 0.25)]


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        (None, {"quantization": "fp8"}, "--quantization fp8: it reads only what a checkpoint has quantised already"),
        ({"quant_method": "quark"}, {}, "quant_method 'quark' is not supported"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, {}, "int4 with act-order"),
        ({"quant_method": "moe_hal"}, {"load_format": "dummy"}, "a quantised model with --load-format dummy"),
        ({"quant_method": "fp8"}, {"variables": {"MOE_HAL_VLLM_QUANTIZE_ACTIVATIONS": "yes"}}, "must be 0 or 1"),
    ],
    ids=["float-checkpoint", "unknown-method", "act-order", "no-files", "bad-variable"],
)
def test_what_the_config_rules_out_is_refused(engines, int4, tmp_path, settings, options, reason):
    shutil.copy(int4[0] / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    assert reason in engines.refusal(tmp_path, **options)


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [
        ("layers.1.self_attn.k_proj.weight", "lacks one of the tensors that make up model.layers.1.self_attn.qkv_proj"),
        ("layers.1.self_attn.o_proj", "not initialized from checkpoint: {'model.layers.1.self_attn.o_proj.weight'}"),
    ],
    ids=["part", "whole"],
)
def test_no_engine_runs_with_weights_that_were_not_loaded(engines, int4, tmp_path, lacking, reason):
    folder = shutil.copytree(int4[0], tmp_path / "copy")
    checkpoints.edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if lacking in key])
    with pytest.raises(JobFailedError, match=re.escape(reason)):
        engines.generate(folder)


def test_the_key_of_compiled_graphs_follows_the_experts_format(engines, tmp_path):
    def factors(format):
        save_own(tmp_path, "granitemoe", [{"format": format}], "int8")
        return engines.call("vllm_quantized_jobs:factors_of_compiled_graphs", tmp_path)[0]

    assert factors("int4") != factors("mxfp4")


@thorough
def test_a_compiled_graph_is_not_reused_for_other_formats(engines, tmp_path):
    """The config is the same, and so would vLLM's key for the graph be."""
    for experts, dense in (("int4", "int4"), ("mxfp4", "int4"), ("mxfp4", "mxfp4")):
        twin = save_own(tmp_path, "granitemoe", [{"format": experts}], dense)
        serve(engines, tmp_path, twin, enforce_eager=False)
