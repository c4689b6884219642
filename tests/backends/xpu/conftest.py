import os

import pytest
import torch

import moe_hal
from moe_hal.conformance.kit.subject import Subject
from moe_hal_xpu import emulation


@pytest.fixture(scope="session")
def xpu_library():
    if reason := emulation.probe():
        stop = pytest.fail if os.environ.get("MOE_HAL_REQUIRE_EMULATORS") == "1" else pytest.skip
        stop(f"xpu cannot be emulated here: {reason}")
    return emulation.library()


@pytest.fixture
def xpu(xpu_library, monkeypatch):
    """The emulated backend, with the conformance suite's fenced and dirty memory."""
    monkeypatch.setenv("MOE_HAL_EMULATE", "1")
    torch.manual_seed(0)
    return Subject("xpu", moe_hal.get_backend("xpu"), lambda call: None)


@pytest.fixture
def tilings(xpu):
    return xpu.backend.kernels.tilings
