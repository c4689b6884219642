"""`moe-hal info`, `build` and `generate`."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny_model, tiny_model, tiny_tokenizer
from transformers import LlamaConfig, ViTConfig
from typer.testing import CliRunner

from moe_hal import BackendUnavailableError
from moe_hal.backend import BackendSpec, Kernels
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend
from moe_hal.cli import app

TEMPLATE = "<{{ messages[0].content }}>{% if add_generation_prompt %}:{% endif %}"


@pytest.fixture(autouse=True)
def only_the_reference(plugin_table):
    """Hides the other backends, some of which take minutes to build."""
    plugin_table[:] = [plugin for plugin in plugin_table if plugin.name == "reference"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, chat_template=TEMPLATE)
    return folder


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def generate(model, *options, prompt="Hello", device="reference"):
    chosen = ("--device", device) if device else ()
    return run("generate", "--model", model, "--prompt", prompt, "--max-new-tokens", 8, *chosen, *options)


def backend(name="abacus", **fields):
    return BackendSpec(**{"name": name, "contract_version": 1, "device_type": "cpu", "load": lambda: KERNELS, **fields})


def no_compiler():
    raise BackendUnavailableError("there is no compiler; install g++")


def words(text):
    return " ".join(text.split())


def assert_fails(result, message):
    assert result.exit_code == 1
    assert re.fullmatch(f"error: .*{message}.*", result.stderr.splitlines()[-1])


def test_python_dash_m_lists_the_commands_without_importing_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "moe_hal", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("moe-hal", "info", "generate", "conform", "bench", "build"))
    assert not re.search(r"\| +transformers$", result.stderr, re.MULTILINE)


def test_info_separates_own_kernels_from_stand_ins():
    kernels = Kernels(grouped_gemm=KERNELS.grouped_gemm, detail="ten [bold]beads")
    with temporary_backend(backend(load=lambda: kernels)):
        text = words(run("info").stdout)
    assert "abacus (from temporary): available detail ten [bold]beads" in text
    assert "own kernels grouped_gemm reference stands in select_topk, sort_routes," in text
    assert "weight formats dense 8-bit activations never" in text
    assert "8-bit activations with fp8, int4, mxfp4, int8, nvfp4, if quantize_activations is set" in text


def test_info_says_why_a_backend_is_unavailable():
    with temporary_backend(backend(probe=lambda: "no card at [/dev/abacus]; plug one in")):
        result = run("info")
    assert result.exit_code == 0
    assert "unavailable reason no card at [/dev/abacus]; plug one in" in words(result.stdout)


def test_emulation_is_always_reported(checkpoint, monkeypatch):
    monkeypatch.setenv("MOE_HAL_EMULATE", "1")
    with temporary_backend(backend(device_type="xpu", probe=lambda: "no card", emulator=backend())):
        assert "available, emulated on the CPU" in run("info").stdout
        assert "abacus: ready for emulation" in run("build").stdout
        assert re.search("backend: abacus .*emulated on the CPU", generate(checkpoint, device="abacus").stdout)


def test_build_calls_build_or_else_load_and_skips_what_cannot_run():
    calls = []
    with (
        temporary_backend(backend("a", build=lambda: calls.append("a built"), load=lambda: calls.append("a loaded"))),
        temporary_backend(backend("b", load=lambda: calls.append("b loaded"))),
        temporary_backend(backend("c", build=lambda: calls.append("c built"), probe=lambda: "no card")),
    ):
        result = run("build")
        assert (result.exit_code, calls) == (0, ["a built", "b loaded"])
        assert "c: skipped, because no card" in result.stdout
        # An image is often built on a machine without the card.
        assert run("build", "--device", "c:1").exit_code == 0
        assert calls[2:] == ["c built"]


def test_a_failed_build_sets_the_status_and_stops_no_other():
    with temporary_backend(backend("a", build=no_compiler)), temporary_backend(backend("b")):
        result = run("build")
    assert_fails(result, "could not build a")
    assert "install g++" in result.stderr
    assert "b: ready" in result.stdout


@pytest.mark.parametrize("command", [("build",), ("generate", "--prompt", "Hello"), ("bench",)])
def test_an_unknown_backend(command):
    assert_fails(run(*command, "--device", "[/abacus]"), r"'\[/abacus\]' names no installed backend.*reference")


@pytest.mark.parametrize(("options", "encoded"), [((), "<[/b] {{ 1 }} é>:"), (("--no-chat",), "[/b] {{ 1 }} é")])
def test_generate_prints_eagers_greedy_answer_and_the_speeds(checkpoint, options, encoded):
    tokenizer = tiny_tokenizer()
    ids = tokenizer(encoded, return_tensors="pt").input_ids
    answer = tokenizer.decode(tiny_model("qwen3_moe").generate(ids, max_new_tokens=8)[0, ids.shape[1] :])
    result = generate(checkpoint, *options, prompt="[/b] {{ 1 }} é")
    assert result.exit_code == 0
    speeds = rf"prefill: {ids.shape[1]} tokens, [\d.]+ tokens/s\ndecode:  7 tokens, [\d.]+ tokens/s"
    sizes = r"experts: float32, .* MiB\ndense:   float32, .* MiB"
    assert re.fullmatch(rf"{re.escape(answer)}\n\n{speeds}\n{sizes}\nbackend: reference.*float32\n", result.stdout)


def test_generate_with_no_template_one_token_and_another_type(tmp_path):
    save_tiny_model(tmp_path, "gpt_oss")
    text = generate(tmp_path, "--dtype", "bf16", "--max-new-tokens", 1).stdout
    assert re.search(r"prefill: 5 tokens.*\nexperts: bfloat16.*\ndense: +bfloat16.*\nbackend: .*bfloat16\n$", text)


def test_generate_is_greedy_unless_asked_to_sample(tmp_path):
    save_tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "num_beams": 2}))

    def answer(*options):
        return generate(tmp_path, *options).stdout.partition("prefill:")[0]

    assert answer("--seed", 1) == answer("--seed", 2)
    assert answer("--temperature", 1) == answer("--temperature", 1) != answer("--temperature", 1, "--seed", 2)


def test_generate_runs_the_chosen_backend_and_names_stand_ins(checkpoint):
    with temporary_backend(backend(load=lambda: dataclasses.replace(KERNELS, combine_rows=None))):
        assert "the reference stood in for combine_rows" in generate(checkpoint, device="abacus").stdout


def test_with_no_compiler_generate_warns_once_unless_that_backend_was_asked_for(checkpoint):
    with temporary_backend(backend("cpu", load=no_compiler)):
        with pytest.warns(RuntimeWarning, match="install g") as warnings:
            assert "backend: reference" in generate(checkpoint, device=None).stdout
        assert sum("install g" in str(warning.message) for warning in warnings) == 1
        assert_fails(generate(checkpoint, device="cpu"), "install g")


def test_generate_without_transformers(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_fails(generate(checkpoint), re.escape("pip install 'moe-hal[transformers]'"))


def test_an_empty_prompt_or_one_cut_inside_a_character(checkpoint):
    assert_fails(generate(checkpoint, prompt=""), "--prompt is empty")
    cut = "café".encode()[:-1].decode(errors="surrogateescape")
    assert_fails(generate(checkpoint, prompt=cut), "--prompt is not valid text at character 3")


def test_a_missing_model(tmp_path):
    assert_fails(generate(tmp_path / "absent"), "no such folder")
    assert_fails(generate(tmp_path), "cannot load model")


@pytest.mark.parametrize(
    ("config", "message"), [(LlamaConfig, "no experts that moe_hal can serve"), (ViTConfig, "not a causal language")]
)
def test_an_unsuitable_model_is_refused_from_its_configuration_alone(tmp_path, config, message):
    config().save_pretrained(tmp_path)
    assert_fails(generate(tmp_path), message)


def test_a_checkpoints_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_fails(generate(tmp_path), "custom code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [("pickle", "model.safetensors"), ("cut", "cannot load the weights"), ("incomplete", "lacks 1 .*model.norm")],
)
def test_bad_weights(tmp_path, damage, message):
    save_tiny_model(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if damage == "pickle":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
        file.unlink()
    elif damage == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    else:
        del tensors["model.norm.weight"]
        save_file(tensors, file)
    assert_fails(generate(tmp_path), message)


def test_a_missing_tokenizer(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    assert_fails(generate(tmp_path), "tokenizer")
