"""The benchmark's bookkeeping and its checks. No test here depends on how long anything takes."""

import dataclasses
import json
import platform
import sys
from itertools import groupby

import pytest
import torch
from matplotlib.image import imread
from tiny_models import save_tiny_model
from typer.testing import CliRunner

from moe_hal.backend import BackendSpec
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend
from moe_hal.bench import contenders, limits
from moe_hal.bench import layer as layer_bench
from moe_hal.bench.checking import check_contenders
from moe_hal.bench.inputs import random_experts, random_normal, route_randomly
from moe_hal.bench.layer import LayerSettings, bench_layer
from moe_hal.bench.memory import bench_memory, peak_bytes, saved_for_backward
from moe_hal.bench.operators import bench_operators
from moe_hal.bench.peers import transformers
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage, usual_storage
from moe_hal.bench.timing import Spread, interleave, spread
from moe_hal.cli import app
from moe_hal.cli.bench_tables import show_layer
from moe_hal.integrations.transformers import dense_bytes, expert_bytes
from moe_hal.integrations.transformers.generation import timed_generate
from moe_hal.layers.linear import Linear
from moe_hal.weights.formats import FORMATS

CPU = torch.device("cpu")
MIB = 2**20
LAYER = Layer(64, 32, 8, 2)
TINY = ("--preset", "64,32,8,2", "--rounds", "2", "--seconds", "0")

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="peak memory is read from Linux's /proc")


@pytest.fixture(autouse=True)
def small_and_repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(limits, "BUFFER_BYTES", MIB)
    monkeypatch.setattr(limits, "_BASELINE_REPEATS", 1)


def settings(layer=LAYER, tokens=(1, 9), **options):
    peers = [] if "formats" in options else ["transformers"]
    return LayerSettings(layer, tokens, rounds=2, seconds=0, **{"peers": peers, **options})


@pytest.fixture
def one_thread():
    """Linux counts resident pages in batches for each core, so many threads blur a peak."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def backend_with(**kernels):
    changed = dataclasses.replace(KERNELS, **kernels)
    return temporary_backend(BackendSpec(name="abacus", contract_version=1, device_type="cpu", load=lambda: changed))


def spoiling(kernel, row):
    def spoiled(*arguments):
        getattr(KERNELS, kernel)(*arguments)
        arguments[-1][row] *= 2

    return backend_with(**{kernel: spoiled})


def test_spread():
    assert spread([5, 1, 100, 2, 4]) == Spread(median=4, low=2, high=5, samples=5)
    assert spread([3]) == Spread(3, 3, 3, 1)


def test_contenders_take_turns_at_going_first():
    assert list(interleave("ab", 2)) == [(1, "a"), (1, "b"), (2, "b"), (2, "a")]


@pytest.mark.parametrize("format", FORMATS)
def test_random_weights_keep_values_near_unit_size_and_differ_by_expert(format):
    w13 = random_experts(Layer(512, 512, 4, 2), usual_storage(format, 64), torch.float32, CPU).w13
    values = w13 if format == "dense" else w13.dequantize()
    assert 0.5 < values.square().sum(2).mean().sqrt() < 2
    assert len(values.flatten(0, 1).unique(dim=0)) == 4 * 1024


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gpt_oss", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_both_contenders_pass_the_check(dtype, gpt_oss, backward):
    rows = bench_layer(settings(dataclasses.replace(LAYER, gpt_oss=gpt_oss), dtype=dtype, backward=backward))
    assert [(row.tokens, row.contender) for row in rows] == [(t, c) for t in (1, 9) for c in ("moe_hal", "grouped_mm")]
    assert all((row.saved_bytes is not None) == backward for row in rows)


@pytest.mark.parametrize(("backward", "experts_moved", "passes"), [(False, 2, 1), (True, 2 * 2 + 8, 3)])
def test_figures_follow_from_the_times(monkeypatch, backward, experts_moved, passes):
    monkeypatch.setattr(layer_bench, "time_call", lambda call, _: 2.0 if call.func.__self__.name == "moe_hal" else 6.0)
    ours, theirs = bench_layer(settings(tokens=[1], backward=backward))
    assert (ours.speedups, theirs.speedups) == ({"grouped_mm": 3}, {})
    elements = 3 * 64 * 32
    assert ours.bytes_per_second == experts_moved * elements * 2 / 2.0
    assert theirs.flops_per_second == passes * 2 * 2 * elements / 6.0


def test_an_accelerators_baselines_follow_from_the_times_and_get_a_table(monkeypatch, capsys):
    row = bench_layer(settings(tokens=[1]))[0]
    assert row.baselines is None
    results = []
    monkeypatch.setattr(limits, "time_call", lambda call, _: results.append(call()) or 2.0)
    plain = limits.baselines(LAYER, 5, torch.float32, CPU)
    assert plain == limits.Baselines(2 * results[0].nbytes / 2.0, 2 * results[-1].numel() * LAYER.hidden / 2.0)
    shares = {"bytes_per_second": 0.71 * plain.copy_bandwidth, "flops_per_second": 0.56 * plain.dense_flops_per_second}
    show_layer([dataclasses.replace(row, baselines=plain, **shares)])
    assert capsys.readouterr().out.split()[-3::2] == ["71%", "56%"]


@pytest.mark.parametrize(
    ("dtype", "backward", "spins_integers", "peaks"),
    [
        (torch.bfloat16, False, True, [6, 6, 12, 30]),
        (torch.bfloat16, True, True, [6, 6, 8, 10]),
        (torch.float32, False, True, [6, 6, 6, 30]),
        (torch.bfloat16, False, False, [6, 6, 6, 6]),
    ],
)
def test_each_contender_is_set_beside_the_peak_of_its_arithmetic(monkeypatch, dtype, backward, spins_integers, peaks):
    monkeypatch.setattr(limits, "time_call", lambda *_: 1.0)
    rates = {dtype: 6, **({torch.int16: 12, torch.int8: 30} if spins_integers else {})}
    options = {"formats": ["fp8", "int4"], "quantize_activations": True, "dtype": dtype, "backward": backward}
    with backend_with(spin=rates.__getitem__, spins_integers=spins_integers, quantizes_activations=("int4",)):
        rows = bench_layer(settings(tokens=[1], device="abacus", **options))
    assert [row.peak_flops_per_second for row in rows] == pytest.approx(peaks)


def test_every_timed_call_gets_fresh_routing(monkeypatch):
    routings = []
    monkeypatch.setattr(layer_bench, "time_call", lambda call, _: routings.append(str(call.args[0].ids)) or 1.0)
    bench_layer(settings(tokens=[16]))
    assert len(set(routings)) == len(routings) == 4


def test_each_turn_settles_on_other_routing_first(monkeypatch):
    events = []
    monkeypatch.setattr(layer_bench, "settle", lambda call, *_: events.append(call))
    monkeypatch.setattr(layer_bench, "time_call", lambda call, _: events.append(call) or 1.0)
    bench_layer(settings(tokens=[16]))
    assert len(events) == 8
    for rehearsal, timed in zip(events[::2], events[1::2], strict=True):
        assert rehearsal.func == timed.func
        assert not torch.equal(rehearsal.args[0].ids, timed.args[0].ids)


@pytest.mark.parametrize("backward", [False, True])
def test_formats_are_compared_with_our_dense_weights(backward):
    rows = bench_layer(settings(tokens=[3], formats=FORMATS[1:], backward=backward))
    assert [(row.contender, row.format) for row in rows] == [("moe_hal", format) for format in FORMATS]
    assert [list(row.speedups) for row in rows] == [[], *[["moe_hal"]] * len(FORMATS[1:])]


@pytest.mark.parametrize(
    ("kernel", "row", "options", "message"),
    [
        ("combine_rows", 1, {}, "grouped_mm and moe_hal differ in the output"),
        ("combine_rows", -1, {"formats": ["int4"]}, "the reference differ in the output"),
        ("grouped_weight_grad", 5, {"backward": True}, "differ in the gradient of w13"),
    ],
)
def test_a_wrong_kernel_is_never_timed(monkeypatch, kernel, row, options, message):
    monkeypatch.delattr(layer_bench, "time_call")
    with spoiling(kernel, row), pytest.raises(ValueError, match=message):
        bench_layer(settings(tokens=[64], device="abacus", **options))


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_gradient_that_cancels_by_chance_is_no_false_alarm(top_k):
    layer = dataclasses.replace(LAYER, top_k=top_k)
    experts = random_experts(layer, Storage(), torch.bfloat16, CPU)
    both = [contenders.ours(layer, Storage(), experts, None), *transformers.contenders(layer, Storage(), experts, None)]
    for x, upstream in random_normal((100, 2, 1, 64), torch.bfloat16, CPU):
        check_contenders(both, layer, route_randomly(x, layer), upstream)


def test_saved_bytes_leave_out_the_weights_and_count_views_once():
    experts = random_experts(LAYER, Storage(), torch.float32, CPU)
    experts.w2.requires_grad_()
    batch = route_randomly(random_normal((5, 64), torch.float32, CPU), LAYER)
    contender = contenders.Contender("any", Storage(), experts, lambda b: (b.x[:2] * b.x[3:]) @ experts.w2[0])
    assert saved_for_backward(contender, batch) == (5 + 2) * 64 * 4


@needs_glibc
@pytest.mark.usefixtures("one_thread")
def test_peak_memory_sees_freed_scratch_and_forgets_earlier_peaks():
    torch.ones(200 * MIB, dtype=torch.uint8)
    assert peak_bytes(lambda: torch.ones(64 * MIB, dtype=torch.uint8).numel(), CPU) == pytest.approx(64 * MIB, rel=0.1)


@needs_glibc
@pytest.mark.usefixtures("one_thread")
def test_memory_beyond_the_output():
    def fused_experts(x, experts, weights, ids, expert_map, out, preactivation):
        out.zero_()
        torch.ones(1024 * len(x), dtype=torch.uint8)

    with backend_with(fused_experts=fused_experts):
        [result] = bench_memory(Layer(256, 32, 8, 2), 2**16, device="abacus")
    assert result.output_bytes == 32 * MIB
    assert result.extra_bytes == pytest.approx(64 * MIB, rel=0.1)


def test_the_command_prints_a_table_and_writes_json(tmp_path):
    result = bench(*TINY, "--tokens", "1,4", "--backward", "--device", "reference", "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["backend"], report["emulated"], report["layer"]["hidden"]) == ("reference", False, 64)
    assert [row["seconds"]["samples"] for row in report["results"]] == [2] * 4
    assert f"{report['results'][0]['speedups']['grouped_mm']:.2f}x" in result.stdout
    assert "bandwidth" in result.stdout
    assert "T=4: round 1" in result.stderr


def test_onnxruntime_meets_our_dense_and_int4_weights():
    pytest.importorskip("onnxruntime", minversion="1.24")  # Python 3.10 gets no later one than 1.23.
    rows = bench_layer(settings(tokens=[9], dtype=torch.float32, formats=["int4", "fp8"], peers=["onnxruntime"]))
    assert {row.label: list(row.speedups) for row in rows if row.contender == "moe_hal"} == {
        "moe_hal": ["onnxruntime", "onnxruntime-a8 int4 g32"],
        "moe_hal int4 g32": ["moe_hal", "onnxruntime int4 g32", "onnxruntime-a8 int4 g32"],
        "moe_hal fp8 128x128": ["moe_hal", "onnxruntime-a8 int4 g32"],
    }


def test_one_run_sets_every_contender_of_ours_beside_onnxruntime_at_its_fastest(tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.24")
    options = ("--formats", "int4,mxfp4,fp8", "--group-size", "32,128", "--quantize-activations", "--tokens", "9")
    result = bench(*TINY, "--preset", "256,128,4,2", *options, "--peers", "onnxruntime", "--json", tmp_path / "out")
    *ours, peer = json.loads((tmp_path / "out").read_text())["results"]
    assert [(row["contender"], row["weights"], row["activations"]) for row in (*ours, peer)] == [
        ("moe_hal", "dense", "bf16"),
        *(
            (name, weights, activations)
            for weights in ("int4 g32", "int4 g128", "mxfp4")
            for name, activations in (("moe_hal", "bf16"), ("moe_hal-a8", "bf16, rounded to 8 bits"))
        ),
        ("moe_hal", "fp8 128x128", "bf16"),
        ("onnxruntime-a8", "int4 g128", "fp32, rounded to 8 bits"),
    ]
    ratios = [peer["seconds"]["median"] / row["seconds"]["median"] for row in ours]
    assert [row["speedups"]["onnxruntime-a8 int4 g128"] for row in ours] == pytest.approx(ratios)
    table = result.stdout.partition("speed-up over onnxruntime-a8 int4 g128")[2]
    assert [word for word in table.split() if word.endswith("x")] == [f"{ratio:.2f}x" for ratio in ratios]


@pytest.mark.parametrize("backward", [False, True])
def test_only_the_a8_contender_lets_the_backend_round(monkeypatch, backward):
    def gemm(rows, weight, *arguments):
        allowed.append(weight.quantize_activations)
        KERNELS.grouped_gemm(rows, weight, *arguments)

    def time_call(call, _):
        allowed.clear()
        call()
        rounded[str(call.func.__self__)] = any(allowed)
        return 1.0

    allowed, rounded = [], {}
    monkeypatch.setattr(layer_bench, "time_call", time_call)
    options = {"formats": ["int4", "fp8"], "quantize_activations": True, "backward": backward}
    with backend_with(grouped_gemm=gemm, quantizes_activations=("int4",)):
        rows = bench_layer(settings(tokens=[3], device="abacus", **options))
    assert rounded == {
        "moe_hal": False,
        "moe_hal int4 g32": False,
        "moe_hal-a8 int4 g32": True,
        "moe_hal fp8 128x128": False,
    }
    assert list(rows[2].speedups) == ["moe_hal int4 g32"]


def test_the_check_tells_rounded_activations_from_a_wrong_result():
    options = {"formats": FORMATS[1:], "quantize_activations": True, "backward": True}
    rows = bench_layer(settings(tokens=[256], device="reference", **options))
    assert [row.format for row in rows if row.contender == "moe_hal-a8"] == list(FORMATS[1:])
    storage = usual_storage("fp8")
    experts = random_experts(LAYER, storage, torch.bfloat16, CPU)
    batch = route_randomly(random_normal((1, 64), torch.bfloat16, CPU), LAYER)
    with spoiling("combine_rows", 0), pytest.raises(ValueError, match="differ in the output"):
        check_contenders([contenders.ours(LAYER, storage, experts, "abacus", True)], LAYER, batch, None)


def test_skewed_routing_loads_a_few_experts():
    layer, x = Layer(8, 8, 128, 8), torch.ones(2048, 8)
    even, skewed = (route_randomly(x, layer, skewed).ids.flatten().bincount().max() / 128 for skewed in (False, True))
    assert even < 1.5 and skewed > 10


def test_operators_are_checked_and_timed():
    rows = bench_operators(settings(tokens=[50]))
    assert [(row.operator, row.copy is not None) for row in rows] == [
        ("route", False),
        ("align", False),
        ("permute", True),
        ("grouped_gemm", False),
        ("combine", True),
    ]
    with spoiling("combine_rows", 3), pytest.raises(ValueError, match="combine and plain PyTorch differ"):
        bench_operators(settings(tokens=[50], device="abacus"))
    assert "PyTorch" in bench(*TINY, "--operators", "--skewed", "--tokens", "1").stdout


def test_overhead_is_given_in_units_of_plain_routing(tmp_path):
    printed = bench(
        "--overhead", "--quantize-activations", "--rounds", "1", "--seconds", "0", "--json", str(tmp_path / "out.json")
    ).stdout
    unit, *ours = json.loads((tmp_path / "out.json").read_text())["results"]
    assert unit["units"]["median"] == 1
    calls = {"route", "fused_experts, int4", "MoE, dense", "MoE, int4, quantised activations"}
    assert calls <= {row["call"] for row in ours if row["call"] in printed}


def test_the_command_draws_a_chart_and_gives_the_peak(tmp_path):
    result = bench(*TINY, "--tokens", "1,4", "--formats", "int4", "--chart", tmp_path / "chart.svg")
    assert "moe_hal int4" in (tmp_path / "chart.svg").read_text()
    assert "The peak is" in result.stdout


def test_a_narrow_chart_keeps_its_whole_title(tmp_path):
    bench(*TINY, "--tokens", "1", "--skewed", "--backward", "--chart", tmp_path / "chart.png")
    assert (imread(tmp_path / "chart.png")[:, [0, -1]] == 1).all(), "there is ink at the edge"


def test_without_transformers_a_layer_is_timed_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = bench(*TINY, "--tokens", "1")
    assert result.exit_code == 0
    assert "pip install 'moe-hal[transformers]'" in result.stdout


@needs_glibc
def test_the_memory_command():
    lines = bench(*TINY, "--memory", "--formats", "dense,int4").stdout.splitlines()
    assert [" ".join(line.split()[:-1]) for line in lines if "32768" in line] == [
        "32768 dense 4.0",
        "32768 int4 g32 4.0",
    ]


def test_the_model_command_says_whether_tokens_agree(tmp_path):
    save_tiny_model(tmp_path, "granite", eos_token_id=list(range(256)))  # It must not stop at the end of a text.
    options = ("--model", tmp_path, "--dtype", "fp32", "--new-tokens", 4, "--rounds", 2)
    assert "All 4 greedy tokens agree" in bench(*options, "--json", tmp_path / "out.json").stdout
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (result["prompt_tokens"], result["decode"]["grouped_mm"]["samples"]) == (512, 2)
    with backend_with(combine_rows=lambda *arguments: arguments[-1].fill_(100)):
        assert "The greedy tokens differ" in bench(*options, "--tokens", 8, "--device", "abacus").stdout


@pytest.mark.parametrize("family", ["llama4", "dbrx", "jetmoe"])
def test_a_family_with_no_grouped_mm_is_timed_beside_its_own_code(family, tmp_path):
    save_tiny_model(tmp_path, family, num_hidden_layers=1)
    result = bench("--model", tmp_path, "--dtype", "fp32", "--tokens", 4, "--new-tokens", 2, "--rounds", 1)
    assert "All 2 greedy tokens agree between eager and moe_hal" in result.stdout


def test_the_model_command_switches_the_rounding_of_activations(tmp_path):
    def gemm(rows, weight, *arguments):
        allowed.append(weight.quantize_activations)
        KERNELS.grouped_gemm(rows, weight, *arguments)

    allowed = []
    save_tiny_model(tmp_path, "granite")
    options = ("--model", tmp_path, "--quantize-activations", "--tokens", 4, "--new-tokens", 2, "--rounds", 1)
    assert "add --formats int4" in bench(*options).stderr
    with backend_with(grouped_gemm=gemm, quantizes_activations=("fp8",)):
        result = bench(*options, "--formats", "fp8", "--device", "abacus")
    assert "moe_hal fp8 a8" in result.stdout
    assert [value for value, _ in groupby(allowed)] == [False, True] * 2


def test_each_form_of_a_model_runs_as_its_name_says(tmp_path, monkeypatch):
    def spy(model, *arguments, **options):
        ours = model.config._experts_implementation, isinstance(model.lm_head, Linear)
        seen.append((*ours, *expert_bytes(model), *dense_bytes(model), "compile_config" in options))
        embeddings.add(model.get_input_embeddings().weight.data_ptr())
        return timed_generate(model, *arguments, **options | {"compile_config": None})

    seen, embeddings = [], set()
    monkeypatch.setattr("moe_hal.bench.model.timed_generate", spy)
    monkeypatch.setattr("moe_hal.bench.model.compiled_options", lambda *_, **__: {"compile_config": True})
    save_tiny_model(tmp_path, "granite")
    options = ("--formats", "fp8", "--quantize-dense", "int8", "--compile", "--tokens", 4, "--new-tokens", 2)
    assert "moe_hal fp8 dense-int8 compiled" in bench("--model", tmp_path, *options, "--rounds", 1).stdout
    assert seen == 2 * [
        ("grouped_mm", False, "bfloat16", "bfloat16", False),
        ("moe_hal", True, "bfloat16", "bfloat16", False),
        ("moe_hal", True, "fp8", "int8", False),
        ("moe_hal", True, "fp8", "int8", True),
    ]
    assert len(embeddings) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--preset", "qwen"), "one of qwen3-30b-a3b, granite"),
        (("--preset", "64,32,2,8"), "K at most E"),
        (("--tokens", "1,0"), "--tokens must be positive"),
        (("--tokens", "1,2", "--memory"), "one count"),
        (("--formats", "int3"), "one of dense, fp8"),
        ((*TINY, "--formats", "int4", "--group-size", "64"), "divide both H and I"),
        (("--group-size", "7"), "--group-size must be"),
        (("--model", "any", "--backward"), "cannot be combined"),
        (("--model", "any", "--formats", "int4,fp8"), "one format"),
        (("--compile",), "need --model"),
        (("--memory", "--backward"), "no gradient"),
        ((*TINY, "--peers", "ggml"), "'ggml' is not an installed peer"),
        (("--operators", "--backward"), "cannot be combined"),
        (("--overhead", "--tokens", "8"), "cannot be combined"),
        (("--sweep", "--memory"), "cannot be combined"),
        (("--sweep", "--formats", "int3"), "one of dense, fp8"),
        (("--sweep", "--preset", "48,32,8,2"), "divide both H and I"),
        (("--quantize-activations",), "needs quantised weights"),
        (("--operators", "--quantize-activations"), "cannot be combined"),
        (("--chart", "chart.txt"), "takes a .png"),
        (("--json", "absent/out.json"), "cannot write in absent"),
    ],
)
def test_bad_options(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]
