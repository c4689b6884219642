"""Launches on a real card."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from triton.runtime import driver

from moe_hal.backend import BackendUnavailableError
from moe_hal_cuda import OLDEST_CAPABILITY
from moe_hal_cuda.target import COMPILER_OPTIONS, Card, Target


class Gpu:
    def __init__(self, index: int) -> None:
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < OLDEST_CAPABILITY:
            raise BackendUnavailableError(
                f"cuda:{index} is sm_{major}{minor}, but the backend needs sm_80 or newer; use another GPU"
            )
        self.card = Card(10 * major + minor, driver.active.utils.get_device_properties(index)["max_shared_mem"])

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        kernel[grid](*arguments, **options, **COMPILER_OPTIONS)


_gpu = cache(Gpu)


@contextmanager
def selected(device: torch.device) -> Iterator[Target]:
    """Makes `device` current, since Triton launches on the current device's current stream, wherever tensors are."""
    with torch.cuda.device(device.index):
        yield _gpu(device.index)
