"""The suite rejects wrong backends for the right reasons, accepts right ones, and says which is which."""

import dataclasses
import json
import re
import shlex
import sys
from types import ModuleType

import pytest
import torch
from typer.testing import CliRunner
from wrong_backends import WRONG_BACKENDS
from wrong_backends.registry import RIGHT

from moe_hal.backend import FORMATS, BackendSpec, Kernels, Weight
from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend
from moe_hal.cli import app
from moe_hal.conformance import Settings, Size
from moe_hal.conformance.runner import run
from moe_hal.conformance.session import Session
from moe_hal.conformance.support_table import support_table

ONE_KERNEL = Kernels(combine_rows=RIGHT.combine_rows)


def spec_of(kernels, **fields):
    return BackendSpec(
        **{"name": "trial", "contract_version": 1, "device_type": "cpu", "load": lambda: kernels} | fields
    )


def conform(kernels, select, **options):
    with temporary_backend(spec_of(kernels)):
        return run(Settings("trial", size=Size.SMALL, select=select, **options))


def command_line(spec, *arguments):
    with temporary_backend(spec):
        return CliRunner().invoke(app, ["conform", *arguments], env={"MOE_HAL_EMULATE": ""}, catch_exceptions=False)


def statuses(results, row):
    return {cell.status for cell in results.table()[row].values()}


def collect_only_files_named_in(select, monkeypatch):
    """Collecting every case takes far longer than running the few that are selected."""
    names = re.findall(r"test_\w+", select)

    def is_ignored(session, collection_path):
        if collection_path.suffix != ".py" or not names:
            return None
        return not any(name in collection_path.name + collection_path.read_text() for name in names)

    monkeypatch.setattr(Session, "pytest_ignore_collect", is_ignored, raising=False)


@pytest.mark.parametrize("name", WRONG_BACKENDS)
def test_a_wrong_backend_is_rejected_for_its_fault(name, monkeypatch):
    backend = WRONG_BACKENDS[name]
    collect_only_files_named_in(backend.caught_by, monkeypatch)
    results = conform(backend.kernels, backend.caught_by, exit_first=True)
    assert not results.passed
    (case,) = results.failures
    assert re.search(backend.message, case.failure), case.failure
    assert backend.kernel in case.own_kernels


def gemm_as_on_matrix_units(rows, weight, offsets, bias, untransposed, out):
    """Decodes weights to the activations' type, and sums in the opposite order."""
    values = torch.stack([weight.expert(expert, rows.dtype) for expert in range(len(offsets))])
    RIGHT.grouped_gemm(
        rows.flip(1), Weight("dense", values.flip(1 if untransposed else 2)), offsets, bias, untransposed, out
    )


def test_other_right_arithmetic_passes_and_the_small_cases_reach_every_cell():
    fused = {name: getattr(RIGHT, name) for name in FUSED_KERNELS}
    results = conform(dataclasses.replace(KERNELS, grouped_gemm=gemm_as_on_matrix_units, **fused), "not test_torch")
    assert results.passed, [case.failure for case in results.failures]
    quantized = [f"{kernel} {format}" for kernel in ("grouped_gemm", "fused_experts") for format in FORMATS[1:]]
    for row in [*BASIC_KERNELS, *FUSED_KERNELS, *quantized]:
        assert statuses(results, row) == {"pass"}
        assert len(results.table()[row]) == (1 if row in ("select_topk", "sort_routes") else 3), row
    # Each name must serve as the -k of the command that repeats it.
    names = [case.name for case in results.cases]
    assert len(set(names)) == len(names)
    assert [name for name in names if not re.fullmatch(r"[\w.\[\]-]+", name)] == []


def test_the_table_blames_only_the_kernel_that_fails_by_itself():
    results = conform(WRONG_BACKENDS["unstable_order"].kernels, "test_sort_routes or test_permute_example")
    assert len(results.failures) == len(results.cases)
    assert statuses(results, "sort_routes") == {"fail"}
    assert "fail" not in statuses(results, "gather_rows")


def test_a_stand_in_is_no_pass():
    results = conform(ONE_KERNEL, "test_combine_strides or test_clamp_is_honoured")
    assert results.passed
    assert results.counts() == {"passed": 4, "failed": 0, "stand-in": 3, "skipped": 0}
    assert [statuses(results, row) for row in ("combine_rows", "grouped_gemm", "fused_experts")] == [
        {"pass"},
        {"stand-in"},
        {"composed"},
    ]


def test_a_declined_call_or_an_unread_format_is_a_stand_in():
    def gemm(rows, weight, offsets, bias, untransposed, out):
        return NotImplemented if untransposed else RIGHT.grouped_gemm(rows, weight, offsets, bias, untransposed, out)

    results = conform(Kernels(grouped_gemm=gemm), "test_unwritten_tail or test_every_fp8_code", complete=True)
    assert statuses(results, "grouped_gemm") == {"partial"}
    assert results.objections() == ["the reference stood in for grouped_gemm, grouped_gemm fp8, grouped_weight_grad"]


def test_a_float_type_that_is_not_served_is_skipped_and_incomplete():
    kernels = dataclasses.replace(ONE_KERNEL, dtypes=(torch.float32, torch.bfloat16))
    results = conform(kernels, "test_combine_sums_in_fp32", complete=True)
    assert results.counts() == {"passed": 2, "failed": 0, "stand-in": 0, "skipped": 1}
    assert results.objections() == ["the backend does not serve float16"]


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        (spec_of(ONE_KERNEL), ["--device", "nothing"], "names no installed backend"),
        (spec_of(ONE_KERNEL, probe=lambda: "no card; plug one in"), ["--device", "trial"], "no card; plug one in"),
        (spec_of(ONE_KERNEL), ["--device", "trial", "--emulate"], "has no emulator"),
        (spec_of(ONE_KERNEL), ["--device", "trial", "-k", "no_such_case"], "no case ran"),
        (spec_of(ONE_KERNEL), ["--device", "trial", "-k", "test_capture"], "no case ran"),
        (spec_of(ONE_KERNEL), ["--device", "trial", "-k", "((("], "did not finish"),
        (spec_of(Kernels()), ["--device", "trial", "-k", "test_odd_strides"], "no case ran a kernel of the backend's"),
    ],
)
def test_a_run_that_shows_nothing_fails_and_replaces_an_old_report(spec, arguments, message, tmp_path):
    path = tmp_path / "report.json"
    path.write_text('{"passed": true}')
    result = command_line(spec, *arguments, "--report", str(path))
    assert result.exit_code == 1
    assert message in result.output
    assert json.loads(path.read_text())["passed"] is False


def test_a_crash_leaves_no_earlier_pass_in_the_report(tmp_path):
    path, left = tmp_path / "report.json", []
    path.write_text('{"passed": true}')

    def about_to_crash():
        left.append(json.loads(path.read_text()))
        raise OSError

    command_line(spec_of(None, load=about_to_crash), "--device", "trial", "--report", str(path))
    assert [(report["passed"], report["objections"]) for report in left] == [(False, ["the run did not finish"])]


def test_a_report_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    spec = spec_of(None, load=lambda: pytest.fail("the run began"))
    result = command_line(spec, "--device", "trial", "--report", str(tmp_path / "absent" / "report.json"))
    assert result.exit_code == 1
    assert re.fullmatch(r"error: .*No such file or directory.*absent/report\.json'\n", result.stderr)


def test_generated_cases_do_not_depend_on_the_modules_that_are_loaded(tmp_path, monkeypatch):
    def drawn():
        calls = []

        def combine_rows(rows, *rest):
            calls.append((rows.shape, rows[0, 0].item()))
            RIGHT.combine_rows(rows, *rest)

        with temporary_backend(spec_of(Kernels(combine_rows=combine_rows))):
            assert run(Settings("trial", select="test_generated and layout and 40 and float32")).passed
        return calls

    before, module = drawn(), ModuleType("literals")
    module.__file__ = str(tmp_path / "literals.py")
    (tmp_path / "literals.py").write_text(str(list(range(100, 1000))))
    monkeypatch.setitem(sys.modules, "literals", module)
    assert drawn() == before


def test_a_failure_shows_its_worst_element_and_a_command_that_repeats_it():
    spec = spec_of(WRONG_BACKENDS["tf32_products"].kernels)
    first = command_line(spec, "--device", "trial", "-k", "test_gemm_shapes and float32 and (deep or ragged)")
    assert first.exit_code == 1
    assert re.search(r"grouped_gemm +FAIL \d+/\d+", first.output)
    worst, command = (re.findall(pattern, first.output)[-1] for pattern in (r"worst element \[.*", r"repeat: (.*)"))
    again = command_line(spec, *shlex.split(command)[2:])
    assert "FAIL: 1 of 1 cases failed" in again.output
    assert worst in again.output


def test_a_kernel_that_raises_shows_its_traceback():
    def broken(*arguments):
        raise OSError("the driver said no")

    (case,) = conform(Kernels(combine_rows=broken), "test_combine_sums_in_fp32", exit_first=True).failures
    assert re.search(r"(?s)in broken.*OSError: the driver said no", case.failure)


def test_an_emulated_run_says_so_everywhere_and_takes_the_small_cases(tmp_path):
    spec = spec_of(ONE_KERNEL, device_type="cuda", probe=lambda: "no card", emulator=spec_of(ONE_KERNEL))
    path = tmp_path / "report.json"
    select = "test_combine or test_odd_strides"
    result = command_line(spec, "--device", "trial", "--emulate", "-k", select, "--report", str(path))
    assert result.exit_code == 0
    assert "EMULATED" in result.output
    report = json.loads(path.read_text())
    assert (report["backend"]["ran_on"], report["size"]) == ("emulated", "small")
    assert report["versions"]["torch"] == torch.__version__
    assert not any("1030" in case["name"] for case in report["cases"])

    with pytest.raises(ValueError, match="does not cover the whole suite"):
        support_table([report])
    table = support_table([report | {"select": ""}]).splitlines()
    assert "| Ran on | emulated |" in table
    assert "| `combine_rows` | pass: bfloat16, float16, float32 |" in table
    assert "| `grouped_gemm` | stand-in: bfloat16, float16, float32 |" in table
