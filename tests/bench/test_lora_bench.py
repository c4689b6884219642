"""`moe-hal bench --lora`. No test here depends on how long anything takes."""

import json

import pytest
import torch
from typer.testing import CliRunner

from moe_hal.bench import lora
from moe_hal.bench.layer import LayerSettings
from moe_hal.bench.presets import Layer
from moe_hal.cli import app

TINY = "bench", "--preset", "64,32,8,2", "--rounds", "1", "--seconds", "0", "--lora", "4"


def test_it_times_decoding_and_training_beside_peft(tmp_path):
    file = tmp_path / "lora.json"
    result = CliRunner().invoke(app, [*TINY, "--formats", "int4", "--json", str(file)])
    assert result.exit_code == 0, result.output
    rows = json.loads(file.read_text())["results"]
    assert [(row["tokens"], row["backward"], row["contender"]) for row in rows] == [
        (*case, name) for case in ((1, False), (512, True)) for name in ("frozen", "LoRA", "PEFT", "frozen", "LoRA")
    ]
    frozen, ours, peft = (row["saved_bytes"] for row in rows[5:8])
    assert ours - frozen == 512 * 64 * 2  # The input.
    assert peft - ours > 8 * 3 * 64 * 32 * 2  # The merged weights.
    assert (rows[5]["over_frozen"], rows[6]["of_peft_bytes"]) == (1, ours / peft)


def test_peft_agrees_on_transposed_experts():
    settings = LayerSettings(Layer(64, 32, 8, 2, gpt_oss=True), (), torch.float32, rounds=1, seconds=0)
    assert [row.contender for row in lora.bench_lora(settings, 3, [(5, True)])] == ["frozen", "LoRA", "PEFT"]


def test_a_misread_factor_is_not_timed(monkeypatch):
    right = lora.as_lora
    monkeypatch.setattr(lora, "as_lora", lambda a, b, *rest: right(a, b.flip(1), *rest))
    with pytest.raises(ValueError, match="PEFT and LoRA differ in the output"):
        lora.bench_lora(LayerSettings(Layer(64, 32, 8, 2), (), rounds=1, seconds=0), 4, [(3, False)])


def test_it_is_a_mode_of_its_own():
    result = CliRunner().invoke(app, [*TINY, "--memory"])
    assert result.exit_code != 0 and "--lora cannot be combined" in result.output
