"""What the cases share. `card` is the second device, and also a backend that serves it."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from second_device import crossings

from moe_hal import get_backend
from moe_hal.backend import BackendSpec
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend


@pytest.fixture(scope="module", autouse=True)
def card_backend():
    with temporary_backend(BackendSpec(name="card", contract_version=1, device_type="card", load=lambda: KERNELS)):
        yield


@contextmanager
def kernels_of(backend):
    """The names of the kernels that it runs."""
    names = []
    with get_backend(backend).dispatcher.observed_by(lambda name, *_: names.append(name)):
        yield names


@contextmanager
def no_experts_cross(count=8):
    """Every tensor of theirs is a stack of matrices, and no activation in these cases is."""
    with crossings() as log:
        yield log
    assert [each for each in log if len(each.shape) == 3 and each.shape[0] == count] == []


def devices(module):
    return {tensor.device.type for tensor in module.state_dict().values()}


def assert_same_gradients(model, twin, **tolerance):
    pairs = [
        (mine, theirs)
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True)
        if theirs.requires_grad
    ]
    assert pairs
    for mine, theirs in pairs:
        assert mine.grad.device == mine.device
        torch.testing.assert_close(mine.grad.cpu(), theirs.grad, **tolerance)


def file_behind(tensor):
    """The file that its memory maps, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *_, name = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end and name.startswith("/"):
            return Path(name)
    return None
