"""The log, the summary that is made of it, and the timing of graphs."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from typer.testing import CliRunner

from moe_hal.backend.selection import get_backend
from moe_hal.bench.contenders import ours
from moe_hal.bench.graphs import time_replays, varied_batches
from moe_hal.bench.inputs import random_experts
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage
from moe_hal.cli import app
from moe_hal.gpu_check import goals
from moe_hal.gpu_check.log import Log
from moe_hal.gpu_check.runner import Check
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.summary import summary

TINY, CPU = Layer(32, 32, 4, 2), torch.device("cpu")


def begun(folder, *stages, layer=goals.LAYER, emulated=False):
    log = Log(folder)
    for stage in stages:
        log.add("card", stage, "begin", layer=str(layer), emulated=emulated)
    return log


def test_a_line_that_was_cut_short_loses_nothing_else(tmp_path):
    begun(tmp_path, "smoke").add("card", "smoke", "result", job="before", outcome="passed")
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"device": "card", "sta')
    Log(tmp_path).add("card", "smoke", "result", job="after", outcome="passed")
    assert list(Log(tmp_path).passes("card", "smoke")) == ["before", "after"]


@pytest.mark.parametrize(
    ("resume", "layer", "emulate", "kept"),
    [
        (True, TINY, False, True),
        (False, TINY, False, False),
        (True, goals.LAYER, False, False),
        (True, TINY, True, False),
    ],
)
def test_only_like_results_are_resumed_and_other_parts_are_left_alone(tmp_path, resume, layer, emulate, kept):
    log = begun(tmp_path, "smoke", "cases", layer=TINY)
    for stage in ("smoke", "cases"):
        log.add("card", stage, "result", job="old", outcome="passed")
    check = Check([Settings("card", tmp_path, layer, [1], emulate=emulate)], ["smoke"], lambda line: None)
    check.run(seconds=0, resume=resume)
    assert not check.finished
    assert bool(Log(tmp_path).passes("card", "smoke")) == kept
    assert Log(tmp_path).passes("card", "cases")


def made_up_summary(folder, **about):
    """Round numbers, which no card gave."""
    log = begun(folder, "timings", "tiling timings", **about)
    figures = {"flops": 6e11, "weight_bytes": 8e8, "copy_bandwidth": 1e12, "dense_flops_per_second": 1.2e15}
    for tokens, seconds in {8192: 1e-3, 64: 1e-3, 1: 4e-5}.items():
        job = f"T={tokens} dense: replayed"
        log.add("card", "timings", "result", job=job, outcome="passed", call_seconds={"median": seconds}, **figures)
    for tiling, seconds in {"slow": 4, "quick": 1}.items():
        times = {"call_seconds": {"median": seconds}, "rule_seconds": {"median": 2}}
        log.add("card", "tiling timings", "result", job=f"T=64 dense: {tiling}", outcome="passed", **times)
    return [" ".join(line.split()) for line in summary(log).splitlines()]


def test_the_summary_holds_the_timings_to_the_goals_and_names_the_best_tiling(tmp_path):
    expected = {
        "T=64 dense quick 2.00, slow 0.50",
        "T=64 dense 1000.0 600 50% 80% quick 2.00",
        "T=8192 dense at least 550 TFLOP/s 600.0 met",
        "T=8192 fp8-a8 at least 900 TFLOP/s not measured",
        "T=64 dense at least 85 % of copy bandwidth 80.0 missed",
        "T=1 dense at most 45 µs 40.0 met",
    }
    assert expected <= set(made_up_summary(tmp_path))


@pytest.mark.parametrize("about", [{"emulated": True}, {"layer": TINY}], ids=["emulated", "another_layer"])
def test_no_goal_is_met_by_another_measurement(tmp_path, about):
    assert sum(line.endswith("not measured") for line in made_up_summary(tmp_path, **about)) == len(goals.GOALS)


@pytest.fixture
def graphs(monkeypatch):
    """Graph capture for the CPU. It records the reference's calls of the kernels that are named in the result."""
    dispatcher, captured = get_backend("reference").dispatcher, {"fused_experts"}

    class Graph(list):
        def replay(self):
            with torch.inference_mode():
                for name, arguments in self:
                    getattr(dispatcher, name)(*arguments)

    @contextmanager
    def capture(graph, stream):
        with dispatcher.observed_by(lambda name, arguments, _: name in captured and graph.append((name, arguments))):
            yield

    for name, value in {"CPUGraph": Graph, "graph": capture, "device": nullcontext}.items():
        monkeypatch.setattr(torch.cpu, name, value, raising=False)
    return captured


def test_a_graph_is_timed_only_if_it_holds_the_work(graphs):
    contender = ours(TINY, Storage(), random_experts(TINY, Storage(), torch.float32, CPU), "reference")
    batches = 2 * varied_batches(TINY, 3, torch.float32, CPU)
    assert time_replays(contender, batches, rounds=3).samples == 3
    graphs.clear()
    with pytest.raises(ValueError, match="another result when it is replayed"):
        time_replays(contender, batches, rounds=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--parts", "lunch"], "--parts takes any of smoke,bench,cpu-experts,suite"),
        (["--formats", "int3"], "a format must be one of"),
        (["--tokens", "0"], "--tokens must be positive"),
        (["--preset", "1,2"], "the layer must be one of"),
    ],
)
def test_bad_options_are_named_before_anything_runs(tmp_path, arguments, message):
    run = CliRunner().invoke(app, ["gpu-check", "--out", str(tmp_path / "results"), *arguments])
    assert run.exit_code == 1
    assert message in run.output
    assert not (tmp_path / "results").exists()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a card")
def test_with_no_card_it_says_why_each_backend_declines():
    run = CliRunner().invoke(app, ["gpu-check"])
    assert run.exit_code == 1
    assert all(f"{name}: " in run.output for name in ("cuda", "xpu", "metax"))
