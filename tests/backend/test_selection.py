"""How `device=`, or the tensors, choose a backend, and how its table of kernels is completed."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_hal
from moe_hal import BackendUnavailableError, get_backend
from moe_hal.backend import BackendSpec, Kernels
from moe_hal.backend.discovery import DISTRIBUTION, Plugin
from moe_hal.backend.selection import backend_for
from moe_hal.reference import kernels as reference

CPU, CARD = torch.device("cpu"), torch.device("cuda:1")


def spec(name, device_type="cpu", **fields):
    return BackendSpec(**{"name": name, "contract_version": 1, "device_type": device_type, "load": Kernels} | fields)


@pytest.fixture
def add(plugin_table, monkeypatch):
    """Adds a backend to a table that starts with the reference alone."""
    monkeypatch.delenv("MOE_HAL_EMULATE", raising=False)
    plugin_table[:] = [plugin for plugin in plugin_table if plugin.name == "reference"]

    def add(name, device_type="cpu", built_in=False, **fields):
        plugin_table.append(Plugin(name, DISTRIBUTION if built_in else "other", spec(name, device_type, **fields)))

    return add


def test_tensors_follow_the_built_in_backend_and_a_name_overrides_it(add):
    add("stranger")
    add("ours", built_in=True)
    assert get_backend().name == get_backend(CPU).name == backend_for("", CPU).name == "ours"
    assert backend_for("stranger", CPU).name == "stranger"


def test_tensors_follow_a_plugin_that_alone_serves_their_type(add):
    add("absent", "cuda", probe=lambda: "no card")
    add("present", "cuda")
    assert backend_for("", CARD).name == get_backend(CARD).name == "present"


def test_a_plugin_serves_tensors_whose_built_in_backend_is_unavailable(add):
    add("cuda", "cuda", built_in=True, probe=lambda: "this torch is built for ROCm")
    add("rocm", "cuda")
    assert backend_for("", CARD).name == "rocm"
    with pytest.raises(BackendUnavailableError, match="built for ROCm"):
        get_backend("cuda")


def test_two_plugins_for_one_type_need_a_name(add):
    add("one")
    add("two")
    with pytest.raises(ValueError, match=r"pass one of \['one', 'two'\] as device="):
        backend_for("", CPU)


def test_with_no_usable_backend_one_warning_names_the_remedy_and_the_reference_runs(add):
    add("ours", built_in=True, probe=lambda: "no compiler; install one")
    with pytest.warns(RuntimeWarning, match="no compiler; install one") as warnings:
        for _ in range(2):
            assert moe_hal.count_tokens(torch.tensor([[1]]), 2).tolist() == [0, 1]
    assert len(warnings) == 1
    with pytest.raises(BackendUnavailableError, match="no compiler; install one"):
        moe_hal.count_tokens(torch.tensor([[1]]), 2, device="ours")


def test_an_index_picks_the_card_and_a_mismatch_raises(add):
    add("vendor", "cuda")
    assert get_backend("vendor:1").device == CARD
    assert backend_for("vendor", CARD).name == backend_for("vendor:1", CARD).name == "vendor"
    for device in (torch.device("cuda:0"), CPU):
        with pytest.raises(ValueError, match=r"takes tensors on cuda:1.*never move"):
            backend_for("vendor:1", device)


def test_an_alias_answers_only_when_the_owner_of_the_name_declines(add):
    add("cuda", "cuda", built_in=True, probe=lambda: "this torch is another vendor's")
    add("vendor", "cuda", built_in=True, aliases=("cuda", "reference"))
    assert get_backend("cuda:1").name == backend_for("", CARD).name == "vendor"
    assert get_backend("reference").name == "reference"


def test_emulation_needs_both_the_variable_and_the_name(add, monkeypatch):
    add("ours", built_in=True)
    add("vendor", "cuda", built_in=True, probe=lambda: "no card", emulator=spec("vendor"))
    with pytest.raises(BackendUnavailableError, match="no card"):
        backend_for("vendor", CPU)
    monkeypatch.setenv("MOE_HAL_EMULATE", "1")
    backend = backend_for("vendor:1", CPU)
    assert (backend.name, backend.device, backend.emulated) == ("vendor", CPU, True)
    assert (backend_for("", CPU).name, backend_for("", CPU).emulated) == ("ours", False)
    monkeypatch.delenv("MOE_HAL_EMULATE")
    with pytest.raises(BackendUnavailableError, match="no card"):
        backend_for("vendor:1", CPU)


def test_a_backend_loads_once_however_many_threads_ask(add):
    loads, start = [], threading.Barrier(4)
    add("slow", load=lambda: loads.append(torch.randn(200_000).sort()) or Kernels())

    def ask(_):
        start.wait()
        return get_backend("slow").dispatcher

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == len(loads) == 1


def test_a_stand_in_is_counted_and_logged_once(add, caplog):
    add("partial", load=lambda: Kernels(sort_routes=reference.sort_routes))
    with caplog.at_level(logging.WARNING, "moe_hal"):
        for tokens in (2, 2, 0):  # The core itself serves empty inputs.
            moe_hal.permute(torch.ones(tokens, 3), torch.zeros(tokens, 1, dtype=torch.int32), 1, device="partial")
    assert get_backend("partial").dispatcher.stand_ins == {"gather_rows": 2}
    (message,) = caplog.messages
    assert "'partial' has no gather_rows kernel" in message


def test_a_fused_kernel_that_declines_is_composed_and_no_option_is_lost(add):
    add("shy", load=lambda: Kernels(select_topk=reference.select_topk, fused_route=lambda *_: NotImplemented))
    weights, ids = moe_hal.route(torch.zeros(1, 3), 1, bias=torch.tensor([0, 0, 1.0]), scale=2.0, device="shy")
    assert (weights.tolist(), ids.tolist()) == ([[2.0]], [[2]])
    assert not get_backend("shy").dispatcher.stand_ins


def test_a_kernel_is_never_handed_a_format_that_it_does_not_declare(add):
    add("dense_only", load=lambda: Kernels(grouped_gemm=lambda *_: pytest.fail("it was handed FP8")))
    weight = moe_hal.Fp8Weight(torch.ones(1, 1, 4).to(torch.float8_e4m3fn), torch.tensor([2.0]))
    assert moe_hal.grouped_gemm(torch.ones(1, 4), weight, torch.tensor([1]), device="dense_only").item() == 8
    assert get_backend("dense_only").dispatcher.stand_ins == {"grouped_gemm": 1}


@pytest.mark.parametrize(
    "activation", ["relu", "gelu_ungated", "silu_ungated", moe_hal.Activation("gpt_oss", alpha=1.0)]
)
def test_an_activation_that_a_backend_does_not_declare_is_composed(add, activation):
    def never(*_):
        pytest.fail("it was handed an activation of a later release")

    add("old", load=lambda: Kernels(fused_experts=never, fused_activation_grad=never))
    torch.manual_seed(0)
    layers = [moe_hal.MoE(8, 4, 3, 2, activation=activation, device=name) for name in ("old", "reference")]
    layers[1].load_state_dict(layers[0].state_dict())
    x = torch.randn(5, 8, requires_grad=True)
    torch.testing.assert_close(*[(y := layer(x), torch.autograd.grad(y.sum(), x)) for layer in layers])
