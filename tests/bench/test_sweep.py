"""The sweep's cells, checks and bookkeeping. No test here depends on how long anything takes."""

import dataclasses
import json

import pytest
import torch
from typer.testing import CliRunner

from moe_hal.backend import BackendSpec
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend
from moe_hal.bench import limits
from moe_hal.bench.inputs import random_experts
from moe_hal.bench.presets import PRESETS, Layer
from moe_hal.bench.storage import ALL, Storage
from moe_hal.bench.sweep import measure, plan
from moe_hal.bench.sweep.plan import SweepSettings, plan_sweep, timed_part
from moe_hal.cli import app

TINY = {"preset": "128,128,4,2", "rounds": 1, "seconds": 0}
COMMAND = ["bench", "--sweep", "--preset", "64,32,4,2", "--formats", "dense", "--tokens", "1,5", "--seconds", "0"]


@pytest.fixture(autouse=True)
def small_and_repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(limits, "BUFFER_BYTES", 2**20)
    monkeypatch.setattr(limits, "arithmetic_peak", lambda *_: 1e6)


def sweep(**options):
    return [cell for cells in measure.bench_sweep(SweepSettings(**{**TINY, **options})) for cell in cells]


def test_the_default_plan_covers_every_axis():
    families = plan_sweep(SweepSettings())
    assert {family.preset for family in families} == set(PRESETS)
    assert all(variant.storage.fits(family.layer) for family in families for variant in family.variants)
    assert [
        [str(each.storage) for each in family.variants if each.dtype == torch.bfloat16] for family in families[:4]
    ] == [
        ["dense", "dense transposed"],
        [
            *("fp8 128x128", "fp8 per tensor", "fp8 per row", "fp8 per column", "fp8 96x96"),
            *("fp8 128x128 transposed", "fp8 per tensor transposed", "fp8 per column transposed"),
        ],
        [
            *("int4 g32", "int4 g128", "int4 per row"),
            *("int4 g32 zero points", "int4 g128 zero points", "int4 per row zero points", "int4 g32 transposed"),
        ],
        ["mxfp4"],
    ]
    for family in families[:4]:
        assert len({variant.dtype for variant in family.variants}) == 3
        assert {(1, False), (4096, False), (1, True), (4096, True)} <= {call[:2] for call in family.calls}


def test_options_narrow_the_plan():
    narrowed = {"formats": ["int4"], "tokens": [7], "group_sizes": [64], "dtypes": [torch.float16], "backward": True}
    [family] = plan_sweep(SweepSettings(preset="granite", quantize_activations=True, **narrowed))
    assert {(each.storage.block, each.dtype) for each in family.variants} == {((1, 64), torch.float16)}
    assert family.calls == [(7, True, False), (7, True, True)]


@pytest.mark.parametrize("layer", PRESETS.values(), ids=PRESETS)
def test_a_part_keeps_the_widths_and_the_rows_for_each_expert(layer):
    for tokens in (1, 8, 64, 512, 4096):
        part, count = timed_part(layer, tokens)
        assert part == dataclasses.replace(layer, experts=part.experts)
        assert count * layer.experts == tokens * part.experts
    assert count < tokens


@pytest.mark.parametrize(
    ("storage", "grid"),
    [
        (Storage("fp8", (ALL, ALL)), (1, 1)),
        (Storage("fp8", (1, ALL)), (256, 1)),
        (Storage("fp8", (ALL, 1), transposed=True), (1, 128)),
        (Storage("fp8", (96, 96)), (3, 2)),
        (Storage("int4", (1, ALL), zero_points=True), (256, 1)),
        (Storage("int4", (1, 32), transposed=True), (256, 4)),
    ],
    ids=str,
)
def test_weights_are_stored_as_their_label_says(storage, grid):
    weight = random_experts(Layer(128, 128, 2, 2), storage, torch.float32, torch.device("cpu")).w13
    codes, scale, zeros, *_ = weight.operand()[1:]
    assert (scale.shape[1:], zeros is not None) == (grid, storage.zero_points)
    assert (codes.mT if storage.transposed else codes).is_contiguous()
    assert 0.5 < weight.dequantize().square().sum(2).mean().sqrt() < 2


def test_every_kind_of_cell_passes_its_check():
    cells = sweep(tokens=[5], quantize_activations=True)
    assert len(cells) == 2 * (4 + 10 + 2 * (9 + 3 + 6 + 3))


@pytest.mark.parametrize(("backward", "experts_moved", "passes"), [(False, 2, 1), (True, 2 * 2 + 2, 3)])
@pytest.mark.parametrize("bandwidth", [1e3, 1e9])
def test_figures_follow_from_the_times_and_the_limits(monkeypatch, backward, experts_moved, passes, bandwidth):
    monkeypatch.setattr(limits, "read_bandwidth", lambda _: bandwidth)
    monkeypatch.setattr(measure, "time_call", lambda call, _: 6.0 if call.func.__self__.storage.transposed else 2.0)
    usual, transposed = sweep(formats=["dense"], dtypes=[torch.bfloat16], tokens=[1], backward=backward)[:2]
    assert (usual.over_usual, transposed.over_usual) == (None, 3)
    elements = 3 * 128 * 128
    limit = max(experts_moved * elements * 2 / bandwidth, passes * 2 * 2 * elements / 1e6)
    assert transposed.over_limit == pytest.approx(6 / limit)


def test_a_large_call_is_timed_in_part_and_after_the_cache_is_emptied(monkeypatch):
    events = []
    monkeypatch.setattr(plan, "_MOST_FLOPS", 0)
    monkeypatch.setattr(measure, "cache_evictor", lambda _: lambda: events.append("evict"))
    monkeypatch.setattr(measure, "time_call", lambda call, _: events.append(len(call.args[0].x)) or 1.0)
    [cell] = sweep(formats=["mxfp4"], dtypes=[torch.float32], tokens=[12], backward=True, rounds=2)
    assert (cell.tokens, cell.timed_tokens, cell.timed_experts) == (12, 6, 2)
    assert events == ["evict", 6, "evict", 6]


@pytest.mark.parametrize(
    ("kernel", "row", "message"),
    [("combine_rows", -1, "in the output"), ("grouped_weight_grad", 1, "in the gradient of w13")],
)
def test_a_wrong_kernel_is_never_timed(monkeypatch, kernel, row, message):
    def spoiled(*arguments):
        getattr(KERNELS, kernel)(*arguments)
        arguments[-1][row] *= 2

    monkeypatch.delattr(measure, "time_call")
    kernels = dataclasses.replace(KERNELS, **{kernel: spoiled})
    spec = BackendSpec(name="abacus", contract_version=1, device_type="cpu", load=lambda: kernels)
    with temporary_backend(spec), pytest.raises(ValueError, match=f"dense, T=9, backward: .* differ {message}"):
        sweep(formats=["dense"], tokens=[9], backward=True, device="abacus")


def test_the_command_ranks_the_cells_and_writes_them_all(tmp_path):
    result = CliRunner().invoke(app, [*COMMAND, "--json", str(tmp_path / "out")], catch_exceptions=False)
    report = json.loads((tmp_path / "out").read_text())
    assert report["complete"] and "12 of 16 cells done" in result.stderr
    ratios, _, ranking = result.stdout.partition("furthest from their limit")
    assert f"{report['results'][1]['over_usual']:.2f}x" in ratios
    worst_first = sorted((cell["over_limit"] for cell in report["results"]), reverse=True)
    assert [word for word in ranking.split() if word.endswith("x")] == [f"{ratio:.1f}x" for ratio in worst_first]


def test_an_interrupted_sweep_keeps_what_it_measured(monkeypatch, tmp_path):
    def time_call(call, _):
        if len(call.args[0].x) == 1:
            return 1.0
        written.append(json.loads((tmp_path / "out").read_text()))  # What a killed process would leave.
        raise KeyboardInterrupt

    written = []
    monkeypatch.setattr(measure, "time_call", time_call)
    result = CliRunner().invoke(app, [*COMMAND, "--json", str(tmp_path / "out")])
    assert result.exit_code != 0 and "4 of 4 cells" in result.stdout
    assert written == [json.loads((tmp_path / "out").read_text())]
    assert (written[0]["complete"], len(written[0]["results"])) == (False, 4)
