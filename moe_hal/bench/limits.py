"""What the machine can do at best."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from moe_hal.backend.selection import Backend
from moe_hal.bench.contenders import Contender
from moe_hal.bench.presets import Layer
from moe_hal.bench.timing import time_call

# Far more than any cache holds.
BUFFER_BYTES = 2**30
_COLUMNS = 1024
_REPEATS = 3
_BASELINE_REPEATS = 10


@dataclass(frozen=True)
class Baselines:
    """What an accelerator does on work with no routing in it.

    Attributes:
        copy_bandwidth: The bytes read and written per second by a copy within the device's memory.
        dense_flops_per_second: Of one matmul by the vendor's library, with the work of the layer's forward call.
    """

    copy_bandwidth: float
    dense_flops_per_second: float


class Limits:
    """The machine's limits at about this moment. Each is measured once."""

    def __init__(self, backend: Backend) -> None:
        self.read_bandwidth = read_bandwidth(backend.device)
        self._has_integer_peaks = backend.kernels.spins_integers
        self._peak = cache(partial(arithmetic_peak, backend))

    def peak(self, contender: Contender, dtype: torch.dtype, backward: bool) -> float | None:
        """The most operations per second for such a call, if the backend can tell."""
        floats = self._peak(dtype)
        integer = _integer_inputs(contender, dtype) if self._has_integer_peaks else None
        if floats is None or integer is None:
            return floats
        forward = max(floats, self._peak(integer) or 0)
        passes = contender.passes(backward)
        return passes / (1 / forward + (passes - 1) / floats)  # Backward is in floats.


def _integer_inputs(contender: Contender, dtype: torch.dtype) -> torch.dtype | None:
    """The narrowest integers that the forward pass may use."""
    if contender.storage.format in ("dense", "fp8"):
        return None
    if contender.quantizes_activations:
        return torch.int8
    return None if dtype == torch.float32 else torch.int16


def cache_evictor(device: torch.device) -> Callable[[], object]:
    """A call that reads enough to push everything else out of the caches."""
    return torch.ones(BUFFER_BYTES // 8, dtype=torch.float32, device=device).sum


def read_bandwidth(device: torch.device) -> float:
    """The most bytes per second that torch reads from memory. Which of its calls comes nearest varies by machine."""
    buffer = torch.ones(BUFFER_BYTES // (4 * _COLUMNS), _COLUMNS, dtype=torch.float32, device=device)
    row = buffer[0].clone()
    readers = (buffer.sum, buffer.max, lambda: buffer @ row)
    return buffer.nbytes / min(time_call(read, device) for read in readers * _REPEATS)


def arithmetic_peak(backend: Backend, dtype: torch.dtype) -> float | None:
    """The most multiplications and additions per second that the backend's own instructions reach."""
    spin = backend.kernels.spin
    if spin is None:
        return None
    operations = spin(dtype)
    return operations / min(time_call(lambda: spin(dtype), backend.device) for _ in range(_BASELINE_REPEATS))


def baselines(layer: Layer, tokens: int, dtype: torch.dtype, device: torch.device) -> Baselines:
    def best_seconds(call: Callable[[], object]) -> float:
        return min(time_call(call, device) for _ in range(_BASELINE_REPEATS))

    source, copy = torch.ones(2, BUFFER_BYTES, dtype=torch.uint8, device=device)
    bandwidth = 2 * source.nbytes / best_seconds(lambda: copy.copy_(source))
    # Random values, since tensor cores run faster on constants.
    rows = torch.randn(tokens * layer.top_k, layer.hidden, dtype=dtype, device=device)
    weight = torch.randn(3 * layer.width, layer.hidden, dtype=dtype, device=device)
    return Baselines(bandwidth, layer.flops(tokens) / best_seconds(lambda: rows @ weight.T))
