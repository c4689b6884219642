"""The examples, run as a user would run them, at a small size."""

import re

import matplotlib.image
from example_programs import run_example
from quantized_checkpoints import sizes
from safetensors.torch import load_file
from tiny_models import save_tiny_model


def test_the_language_model_learns_and_balancing_evens_its_load(tmp_path):
    plot = tmp_path / "plots" / "balancing.png"
    result = run_example("train_lm.py", "--steps", "60", "--batch-size", "4", "--plot", plot)
    assert result.returncode == 0, result.stderr
    runs = re.findall(r"^(.+): loss (\S+) -> (\S+), busiest expert (\S+)x", result.stdout, re.MULTILINE)
    assert all(float(last) < 0.6 * float(first) for _, first, last, _ in runs)
    peaks = {name: float(peak) for name, _, _, peak in runs}
    assert peaks["bias"] < peaks["no balancing"] > peaks["aux loss"]
    assert matplotlib.image.imread(plot).std() > 0


def test_a_text_that_is_too_short_is_named(tmp_path):
    (tmp_path / "short.txt").write_text("short")
    result = run_example("train_lm.py", "--text", tmp_path / "short.txt")
    assert result.returncode == 2
    assert "--text must be longer" in result.stderr


def test_replay_restores_the_samplers_experts():
    result = run_example("replay_routes.py", "--new-tokens", "6")
    assert result.returncode == 0, result.stderr
    without, with_replay = map(float, re.findall(r"replay: (\S+)%", result.stdout))
    assert without < 90
    assert with_replay == 100
    assert float(re.search(r"norm (\S+)", result.stdout)[1]) > 0


def test_an_adapter_on_int4_experts_lowers_held_out_perplexity(tmp_path):
    save_tiny_model(tmp_path / "model", "granite", **sizes("granite"))
    (tmp_path / "text.txt").write_text("The rays of light which differ in colour differ also in refrangibility. " * 20)
    places = [
        f"--{name}={tmp_path / file}"
        for name, file in {"model": "model", "text": "text.txt", "adapter": "adapter", "plot": "loss.png"}.items()
    ]
    result = run_example("finetune_qlora.py", *places, "--length=32", "--learning-rate=0.01")
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"held-out perplexity \w+: (\S+)", result.stdout))
    assert after < 0.5 * before
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter" / "adapter_model.safetensors").values())
    assert matplotlib.image.imread(tmp_path / "loss.png").std() > 0
