"""Choosing the backend and building it, against a made-up torch version and an SDK whose compiler takes notes."""

import _ctypes
import ctypes
import json
import shlex
import sys
from pathlib import Path

import pytest
import torch

import moe_hal
from moe_hal.backend.discovery import plugins
from moe_hal.errors import BackendUnavailableError
from moe_hal.native import Launch, cuda_dialect
from moe_hal_metax import card

# Any shared library will do for its output.
NOTE_TAKER = f"""
import json, shutil, sys
with open(sys.argv[1] + ".log", "a") as log:
    print(json.dumps(sys.argv[2:]), file=log)
if "-o" in sys.argv:
    shutil.copy({getattr(_ctypes, "__file__", torch._C.__file__)!r}, sys.argv[sys.argv.index("-o") + 1])
"""
# Through the shell, since a shebang cannot name a Python whose path has a space.
FAKE_COMPILER = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", NOTE_TAKER])} "$0" "$@"\n'
SWITCHES = ("MOE_HAL_EMULATE", "MOE_HAL_METAX_ARCH", "MOE_HAL_METAX_ON_NVIDIA")


@pytest.fixture
def switched(monkeypatch):
    """The mask of cards that each type's matrix units were last given. These cards pass every check."""
    masks = {}

    def enable(is_fp16, cards):
        masks["fp16" if is_fp16 else "bf16"] = cards.value
        return cards.value != 0

    check = cuda_dialect.enable_where_right
    monkeypatch.setattr(ctypes.CDLL, "moe_enable_matrix_units", staticmethod(enable), raising=False)
    monkeypatch.setattr(cuda_dialect, "enable_where_right", lambda *given: check(*given, lambda *_: torch.ones(1)))
    return masks


@pytest.fixture
def machine(monkeypatch, tmp_path, plugin_table, switched):
    """Pretends to be a machine with this torch and cards of these capabilities."""
    for name in (*SWITCHES, *card.HPCC.variables):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MOE_HAL_CACHE", str(tmp_path / "cache"))
    for name in ("MACA", "HPCC"):
        monkeypatch.setattr(card, name, getattr(card, name)._replace(usual_root=str(tmp_path / "opt" / name.lower())))

    def pretend(version="2.10.0+metax3.8.0.7", cards=((8, 0), (8, 0)), capturing=False):
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=0: cards[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda card: "MetaX C500")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        plugin_table[:] = plugins.__wrapped__()

    return pretend


def install(root, flavour):
    compiler = root / flavour.compiler
    compiler.parent.mkdir(parents=True)
    compiler.write_text(FAKE_COMPILER)
    compiler.chmod(0o755)
    return compiler


def commands(compiler):
    return [json.loads(line) for line in Path(f"{compiler}.log").read_text().splitlines() if "--version" not in line]


def test_every_name_selects_it_on_metax_torch(machine, tmp_path):
    machine()
    install(tmp_path / "opt/maca", card.MACA)
    for name, device in {"metax": "cuda", "metax:1": "cuda:1", "cuda": "cuda", "cuda:1": "cuda:1"}.items():
        backend = moe_hal.get_backend(name)
        assert (backend.name, backend.device, backend.emulated) == ("metax", torch.device(device), False)
    assert moe_hal.backend.selection.backend_for("", torch.device("cuda:1")).name == "metax"
    assert backend.kernels.detail == "MetaX C500, built by mxcc, matrix units for bfloat16 and float16"


def test_the_check_of_the_matrix_units_vouches_only_for_cards_of_its_kind(machine, switched, tmp_path):
    machine(cards=[(8, 0), (8, 9), (8, 0)])
    install(tmp_path / "opt/maca", card.MACA)
    card.load()
    assert switched == {"bf16": 0b101, "fp16": 0b101}


def test_loading_under_graph_capture_never_waits_for_the_card(machine, switched, tmp_path):
    machine(capturing=True)
    install(tmp_path / "opt/maca", card.MACA)
    with pytest.warns(RuntimeWarning, match=r"get_backend\('metax'\) first"):
        assert card.load().detail.endswith("no matrix units")
    assert switched == {"bf16": 0, "fp16": 0}


@pytest.mark.parametrize(
    ("version", "cards", "missing"),
    [
        ("2.10.0+cu128", [(9, 0)], r"torch 2.10.0\+cu128 is not MetaX's build.*MOE_HAL_EMULATE=1"),
        ("2.8.0+metax3.5.3.9", [(8, 0)], "too old.*SDK 3.8"),
        ("2.10.0+metax3.8.0.7", [(8, 0), (9, 1)], "capability 9.1; set MOE_HAL_METAX_ARCH"),
        ("2.10.0+metax3.8.0.7", [], "finds no card.*mx-smi"),
        ("2.10.0+metax3.8.0.7", [(8, 0)], "mxcc' was not found.*set MACA_PATH"),
        ("2.10.0+mars3.8.2.2", [(8, 0)], "htcc' was not found.*set HPCC_PATH"),
    ],
)
def test_it_says_what_is_missing(machine, version, cards, missing):
    machine(version, cards)
    with pytest.raises(BackendUnavailableError, match=missing):
        moe_hal.get_backend("metax")


def test_it_notices_that_pip_has_replaced_metaxs_torch(machine, tmp_path):
    machine("2.13.0+cu130", [])
    install(tmp_path / "opt/maca", card.MACA)
    assert "pip may have replaced it" in card.probe()


def test_it_does_not_answer_to_cuda_elsewhere(machine, monkeypatch):
    monkeypatch.setenv("MOE_HAL_METAX_ON_NVIDIA", "1")
    machine("2.10.0+cu128", [(9, 0)])
    assert next(plugin for plugin in plugins() if plugin.name == "metax").spec.aliases == ()


@pytest.mark.parametrize("variable", ["MACA_PATH", "MACA_HOME", "MACA_ROOT"])
def test_the_command_line_for_maca(machine, monkeypatch, tmp_path, variable):
    machine()
    root = tmp_path / "my sdk"
    compiler = install(root, card.MACA)
    monkeypatch.setenv("MACA_ROOT", "/elsewhere")
    monkeypatch.setenv(variable, str(root))
    moe_hal.get_backend("metax")

    *compiles, link = commands(compiler)
    flags = ["-x", "maca", "-std=c++17", "-O3", "-fPIC", "-DMOE_DIALECT_MACA", f"-I{root}/include"]
    flags += [f"--maca-path={root}", "--offload-arch=xcore1000"]
    assert [command[: len(flags)] for command in compiles] == [flags] * len(cuda_dialect.SOURCES)
    assert {command[-3] for command in compiles} == set(cuda_dialect.SOURCES)
    assert link[0] == "-shared"
    assert link[-3:] == [f"--maca-path={root}", f"-L{root}/lib", "-lmcruntime"]


@pytest.mark.parametrize(("version", "variable"), [("2.10.0+mars3.8", "HPCC_PATH"), ("2.10.0+metax3.8", "MACA_PATH")])
def test_the_command_line_for_hpcc(machine, monkeypatch, tmp_path, version, variable):
    machine(version)
    compiler = install(tmp_path, card.HPCC)
    monkeypatch.setenv(variable, str(tmp_path))
    moe_hal.get_backend("metax")

    *compiles, link = commands(compiler)
    assert compiles[0][:7] == [
        "-x",
        "hpcc",
        "-std=c++17",
        "-O3",
        "-fPIC",
        "-DMOE_DIALECT_HPCC",
        f"-I{tmp_path}/include",
    ]
    assert link[-2:] == [f"-L{tmp_path}/lib", "-lhcruntime"]


@pytest.mark.parametrize(
    ("cards", "named", "expected"),
    [
        ([], "", ["xcore1000"]),
        ([(8, 6), (8, 0)], "", ["xcore1000", "xcore1500"]),
        *(([(8, minor)], "", ["xcore1600"]) for minor in (7, 8, 9)),
        ([(9, 1)], "xcore1002, xcore1600", ["xcore1002", "xcore1600"]),
    ],
)
def test_architectures(machine, monkeypatch, cards, named, expected):
    machine(cards=cards)
    monkeypatch.setenv("MOE_HAL_METAX_ARCH", named)
    assert [flag.partition("=")[2] for flag in card.recipe().flags if flag.startswith("--offload-arch")] == expected


def test_an_image_built_with_no_card_runs_with_no_compiler(machine, tmp_path):
    machine(cards=[])
    compiler = install(tmp_path / "opt/maca", card.MACA)
    next(plugin for plugin in plugins() if plugin.name == "metax").spec.build()
    compiler.unlink()
    machine()
    assert moe_hal.get_backend("metax").name == "metax"


def test_the_switch_builds_with_nvcc_for_the_cards_here(machine, monkeypatch):
    machine("2.10.0+cu128", [(8, 9)])
    monkeypatch.setenv("MOE_HAL_METAX_ON_NVIDIA", "1")
    assert card.probe() is None
    assert card.recipe().compiler == ("nvcc",)
    assert "-gencode=arch=compute_89,code=sm_89" in card.recipe().flags


def test_kernels_run_on_the_current_stream_of_the_tensors_card(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 1000 + index, raising=False)
    assert cuda_dialect._launch(torch.device("cuda:3")) == Launch(stream=1003, device_index=3)
