"""Real engines on tiny models, against transformers in fp32."""

import json
import subprocess

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny_models import tiny_tokenizer
from vllm_engines import PROGRAMS, PROMPTS, ROOT, Run, environment, reason_of
from vllm_models import save_model

from moe_hal.ops.linear import torch_is_faster

# In fp32, only the order of sums differs.
EXACT = 1e-4


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    # Sizes that give each kind of weight a number of bytes of its own.
    model = save_model("granitemoe", folder, intermediate_size=96, vocab_size=320)
    tiny_tokenizer("{{ messages[0].content }}").save_pretrained(folder)
    return folder, model


@torch.no_grad()
def assert_as_close_as_transformers_bf16(run, folder, model):
    """By medians, since a token whose route changes with the rounding is far off in any engine."""
    rounded = type(model).from_pretrained(folder, dtype=torch.bfloat16)
    own = [rounded(torch.tensor([each[:-1]])).logits[0].float().log_softmax(-1) for each in run.sequences]
    assert run.errors(model).median() < 1.5 * Run(run.sequences, own, "").errors(model).median()


def test_bf16_is_as_close_as_transformers_own_and_keeps_one_copy_of_each_weight(engines, granite):
    folder, model = granite
    (result, copies), log = engines.call("vllm_jobs:generate_and_count_copies", folder, PROMPTS, dtype="bfloat16")
    run = Run(*result, log)
    linears = "0 of 7 linear layers" if torch_is_faster(torch.ones(1).bfloat16()) else "7 of 7 linear layers (bfloat16)"
    assert run.summary.startswith(f"moe_hal serves 2 layers of experts (bfloat16) and {linears} on backend 'cpu'")
    assert log.count("moe_hal serves") == 1
    assert_as_close_as_transformers_bf16(run, folder, model)

    w13, w2, tied_head = 2 * 8 * 192 * 64, 2 * 8 * 64 * 96, 2 * 320 * 64
    assert (copies[w13], copies[w2], copies[tied_head]) == (2, 2, 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("llama4_text", {}, id="weighting on the input"),
        pytest.param("gpt_oss", {"tensor_parallel_size": 2}, id="biases, under tensor parallelism"),
        pytest.param(
            "qwen2_moe",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True},
            id="a shared expert, under expert parallelism",
        ),
    ],
)
def test_families_match_transformers(engines, tmp_path, kind, options):
    model = save_model(kind, tmp_path)
    run = engines.generate(tmp_path, dtype="float32", **options)
    assert run.summary.startswith("moe_hal serves 2 layers of experts (float32)")
    assert run.log.count("moe_hal serves") == options.get("tensor_parallel_size", 1)
    assert run.errors(model).max() < EXACT


def test_every_activation_matches_vllm_s_formula(engines, granite):
    (names, errors), _ = engines.call("vllm_jobs:activation_errors", granite[0])
    assert {name for name, _ in errors} == set(names)
    assert [(name, error) for name, error in errors if not error < 1e-5] == []


def test_a_named_backend_serves_it(engines, granite):
    folder, model = granite
    run = engines.generate(folder, dtype="float32", variables={"MOE_HAL_VLLM": "metax", "MOE_HAL_EMULATE": "1"})
    assert "on backend 'metax', emulated" in run.summary
    assert "stands in" not in run.log
    assert run.errors(model).max() < EXACT


def test_compiled_it_matches_transformers(engines, granite):
    folder, model = granite
    run = engines.generate(folder, dtype="bfloat16", enforce_eager=False, max_num_batched_tokens=128)
    assert_as_close_as_transformers_bf16(run, folder, model)
    assert list(engines.cache.glob("torch_compile_cache/torch_aot_compile/*/*/model"))


def test_compiled_graphs_are_not_shared_with_stock_vllm_or_another_backend(engines):
    switches = [{"MOE_HAL_VLLM": each} for each in ("0", "1", "reference")]
    switches.append({"MOE_HAL_VLLM_QUANTIZE_ACTIVATIONS": "1"})
    assert len({engines.call("vllm_jobs:key_of_compiled_graphs", variables=each)[0] for each in switches}) == 4


def test_adapters_on_other_layers_are_served_and_those_on_experts_refused(engines, granite, tmp_path):
    folder, model = granite
    config = LoraConfig(r=8, target_modules=["o_proj"], init_lora_weights=False)
    adapted = get_peft_model(type(model).from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path)
    options = {"dtype": "bfloat16", "lora_target_modules": ["o_proj"]}
    result, log = engines.call("vllm_jobs:generate_with_adapter", folder, tmp_path, PROMPTS, **options)
    run = Run(*result, log)
    assert run.errors(adapted).median() < run.errors(model).median() / 5

    assert "LoRA on model.layers.0.block_sparse_moe.experts" in engines.refusal(folder, enable_lora=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"variables": {"MOE_HAL_VLLM": "tpu"}}, "'tpu' names no installed backend"),
        ({"variables": {"MOE_HAL_VLLM": "metax"}}, "backend 'metax' is unavailable"),
        ({"moe_backend": "triton"}, "--moe-backend triton"),
    ],
)
def test_an_engine_that_cannot_be_served_does_not_start(engines, granite, options, reason):
    assert reason in engines.refusal(granite[0], **options)


def test_data_parallelism_stops_at_the_start_and_not_at_the_first_request(engines, granite):
    assert "--data-parallel-size" in reason_of(engines.call, "vllm_jobs:start_data_parallel", granite[0])


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_model_with_nothing_to_serve_does_not_start(engines, tmp_path, stages):
    save_model("llama", tmp_path)
    reason = engines.refusal(tmp_path, dtype="float32", pipeline_parallel_size=stages)
    assert "LlamaForCausalLM: it has no experts" in reason


def test_layers_that_need_vllm_s_own_kernels_are_refused(engines, granite):
    found, _ = engines.call("vllm_jobs:refusals_of_layers", granite[0])
    assert found.pop("gathering") is None
    reasons = {
        "input": "more than one",
        "situ": "no constants",
        "eplb": "--enable-eplb",
        "deepep": "deepep_low_latency",
    }
    assert {name: reasons[name] in reason for name, reason in found.items()} == dict.fromkeys(reasons, True)


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({"version": "0.31.2"}, "vLLM 0.31.2"),
        ({"version": "0.37.0rc1"}, "knows those of 0.32 to 0.36"),
        ({"rival": True}, "another plugin has claimed them"),
    ],
)
def test_loading_the_plugin_stops_vllm_where_it_cannot_hook_in(engines, situation, reason):
    assert reason in reason_of(engines.call, "vllm_jobs:load_plugins", **situation)


def test_registering_by_hand_reaches_the_workers_or_is_refused(engines):
    job = "vllm_jobs:switch_after_registering"
    assert engines.call(job, "cpu", variables={"MOE_HAL_VLLM": "", "VLLM_PLUGINS": "other,moe_hal"})[0] == "cpu"
    assert "VLLM_PLUGINS=other" in reason_of(engines.call, job, None, variables={"VLLM_PLUGINS": "other"})


@pytest.mark.parametrize("switch", ["", "0"])
def test_unasked_the_entry_point_imports_nothing_else(engines, switch):
    program = """
import sys
from importlib.metadata import entry_points
(plugin,) = entry_points(group="vllm.general_plugins", name="moe_hal")
before = set(sys.modules)
plugin.load()()
print(*set(sys.modules) - before)
"""
    variables = environment(engines.cache, MOE_HAL_VLLM=switch)
    assert subprocess.check_output([PROGRAMS / "python", "-c", program], env=variables).split() == [b"moe_hal_vllm"]


def test_vllm_serve_answers_concurrent_requests_from_an_openai_client(engines, granite, tmp_path):
    folder, model = granite
    flags = "--model", folder, "--tokens", "6", "--json", tmp_path / "answers", "--dtype", "float32", "--enforce-eager"
    command = [PROGRAMS / "python", ROOT / "tools/vllm/ask.py", *flags]
    finished = subprocess.run(command, env=environment(engines.cache), cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith("moe_hal serves 2 layers of experts")

    answers = json.loads((tmp_path / "answers").read_text())
    assert len(answers) == 4
    for each in answers:
        expected = model.generate(torch.tensor([each["prompt_ids"]]), max_new_tokens=6, do_sample=False)
        assert each["prompt_ids"] + each["answer_ids"] == expected[0].tolist()
