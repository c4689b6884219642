"""When the backend declines."""

import subprocess
import sys

import pytest
import torch

import moe_hal_cuda
from moe_hal.errors import BackendUnavailableError

triton = pytest.importorskip("triton")


@pytest.fixture
def machine(monkeypatch):
    """A CUDA build of torch with two cards. A test may change their capabilities."""
    capabilities = [(7, 5), (9, 0)]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    return capabilities


def probe():
    return moe_hal_cuda.moe_hal_backend().probe()


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (torch, "__version__", "2.10.0+metax3.8.0.7", "MetaX"),
        (torch, "__version__", "2.10.0+mars3.8.2.2", "MetaX"),
        (torch.version, "maca", "3.8", "MetaX"),
        (torch.version, "hip", "7.1", "ROCm"),
        (torch.version, "cuda", None, "no CUDA"),
        (moe_hal_cuda, "find_spec", lambda name: None, "moe-hal[cuda]"),
    ],
)
def test_it_declines_with_the_reason(machine, monkeypatch, owner, name, value, reason):
    assert probe() is None
    monkeypatch.setattr(owner, name, value, raising=False)
    assert reason in probe()


def test_it_declines_without_a_recent_card(machine):
    machine.pop()
    assert "sm_75" in probe()
    machine.pop()
    assert "no NVIDIA GPU" in probe()


def test_it_declines_an_old_triton(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(BackendUnavailableError, match=r"3\.6 or newer, but this is 3\.5\.1"):
        moe_hal_cuda.moe_hal_backend().load()


def test_it_declines_an_old_card_beside_a_recent_one(machine):
    from moe_hal_cuda import gpu

    with pytest.raises(BackendUnavailableError, match="cuda:0 is sm_75"):
        gpu.gpu_of(torch.device("cuda:0"))


def test_describing_the_backend_does_not_import_triton():
    code = (
        "import sys, moe_hal_cuda; moe_hal_cuda.moe_hal_backend().emulator.probe(); sys.exit('triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
