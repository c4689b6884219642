"""`moe-hal quantize`."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from quantized_checkpoints import LAYOUTS, edit_config, quantize_folder, sizes, write_checkpoint
from tiny_models import save_tiny_model, token_ids, vision_model
from transformers import AutoModelForCausalLM, AutoTokenizer, modeling_utils
from typer.testing import CliRunner

from moe_hal.cli import app
from moe_hal.integrations.transformers import MoeHalConfig, dense_bytes, expert_bytes, load_quantized

COMPANIONS = ("preprocessor_config.json", "additional_chat_templates/tools.jinja", "LICENSE", "tokenizer.model")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    save_tiny_model(folder, **sizes("qwen3_moe"), hidden_size=64, vocab_size=6144, chat_template="{{ messages }}")
    (folder / "additional_chat_templates").mkdir()
    for name in (*COMPANIONS, "pytorch_model.bin", "modeling_own.py"):
        (folder / name).write_text("{}")
    edit_config(folder, "generation_config.json", temperature=0.5, _from_model_config=False)  # It cannot be saved.
    edit_config(folder, auto_map={"AutoModel": "modeling_own.Own"})
    return folder


def quantize(model, output, *options):
    arguments = ["quantize", "--model", model, "--output", output, *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def logits(model):
    with torch.no_grad():
        return model(token_ids()).logits


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_it_writes_the_model_that_the_config_gives_and_all_that_goes_with_it(saved, tmp_path):
    options = "--format", "int4", "--zero-points", "--quantize-dense", "int8", "--dtype", "bf16", "--shard-size", 1
    result = quantize(saved, output := tmp_path / "new" / "model", *options)
    assert result.stdout.startswith("experts: int4, 0.2 MiB\ndense:   int8, 0.4 MiB\nwrote ")
    config = MoeHalConfig("int4", zero_points=True, dense="int8")
    expected = AutoModelForCausalLM.from_pretrained(saved, quantization_config=config, dtype=torch.bfloat16)
    torch.testing.assert_close(load_quantized(output).state_dict(), expected.state_dict(), rtol=0, atol=0)

    before, after = contents(saved), contents(output)
    assert "model.safetensors.index.json" in after and "auto_map" not in json.loads(after["config.json"])
    assert {name for name in before if after.get(name) != before[name]} == {
        *("config.json", "model.safetensors", "pytorch_model.bin", "modeling_own.py")
    }
    assert len({file.stat().st_mode for file in output.iterdir() if file.is_file()}) == 1
    assert AutoTokenizer.from_pretrained(output).chat_template["default"] == "{{ messages }}"
    assert "nothing to convert" in quantize(output, tmp_path / "again").stderr


def test_it_takes_a_revision_from_the_hub_s_cache(saved, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    shutil.copytree(saved, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert quantize("someone/model", tmp_path / "out", "--format", "fp8", "--revision", "v2").exit_code == 0
    assert contents(tmp_path / "out").keys() >= {"tokenizer.json", "model.safetensors", *COMPANIONS}


@pytest.mark.parametrize(
    ("family", "layout", "options", "formats"),
    [("qwen3_moe", "gptq", (), "int4 int4"), ("gpt_oss", "mxfp4", ("--quantize-dense", "fp8"), "mxfp4 fp8")],
)
def test_it_converts_another_library_s_checkpoint(family, layout, options, formats, tmp_path):
    folder, _ = write_checkpoint(tmp_path, family, layout)
    assert "quantised already" in quantize(folder, tmp_path / "out", "--format", "int4").stderr
    assert quantize(folder, tmp_path / "out", *options).exit_code == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert [*expert_bytes(model), next(iter(dense_bytes(model)))] == formats.split()
    if not options:
        assert torch.equal(logits(model), logits(load_quantized(folder)))


@pytest.mark.parametrize("foreign", [False, True])
def test_it_keeps_a_vision_tower(foreign, tmp_path):
    original = vision_model("qwen3_5_moe")
    original.save_pretrained(folder := tmp_path / "twin")
    if foreign:
        folder, _ = quantize_folder(tmp_path, *LAYOUTS["block-fp8"])
    assert quantize(folder, tmp_path / "out", *(() if foreign else ("--format", "fp8"))).exit_code == 0
    model = type(original).from_pretrained(tmp_path / "out")
    assert list(expert_bytes(model)) == ["fp8"]
    torch.testing.assert_close(model.model.visual.state_dict(), original.model.visual.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(logits(load_quantized(tmp_path / "out")), logits(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "say how to round them"),
        (("--zero-points",), "need --format"),
        (("--format", "int4", "--quantize-tied"), "needs --quantize-dense"),
        (("--format", "int4", "--group-size", 64), "down_proj: group_size must be 32 or -1"),
    ],
)
def test_bad_options_are_refused_with_no_weights_at_hand(options, message, saved, tmp_path):
    shutil.copy(saved / "config.json", tmp_path)
    result = quantize(tmp_path, tmp_path / "a" / "b", *options)
    assert (result.exit_code, message in result.stderr, len(list(tmp_path.iterdir()))) == (1, True, 1)


def test_it_writes_over_nothing(saved, tmp_path):
    before = contents(saved)
    for output, message in {saved: "not empty", saved.parent: "not empty", saved / "LICENSE": "is a file"}.items():
        assert message in quantize(saved, output, "--format", "int8").stderr
    assert contents(saved) == before
    (tmp_path / ".saving-killed").mkdir()
    assert quantize(saved, tmp_path, "--format", "int8").exit_code == 0


@pytest.mark.parametrize("mishap", ["a full disk", "a signal", "a failed move", "another writer"])
def test_a_failure_leaves_nothing_behind(mishap, saved, tmp_path, monkeypatch):
    save, rename = modeling_utils.safe_save_file, Path.rename

    def saving(*arguments, **options):
        save(*arguments, **options)
        if mishap == "a full disk":
            raise OSError("No space left on device")
        if mishap == "a signal":
            signal.raise_signal(signal.SIGTERM)
        if mishap == "another writer":
            (tmp_path / "config.json").write_text("theirs")

    def moving(file, place):
        if place == tmp_path / "config.json":
            assert contents(file.parent).keys() == {"config.json"}  # Until now, nothing could load the folder.
            raise OSError("Input/output error")
        return rename(file, place)

    monkeypatch.setattr(modeling_utils, "safe_save_file", saving)
    monkeypatch.setattr(Path, "rename", moving)
    assert quantize(saved, tmp_path, "--format", "int8").exit_code != 0
    left = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert left == ({"config.json": "theirs"} if mishap == "another writer" else {})
