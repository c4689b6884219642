"""How much memory a call needs."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moe_hal.backend.selection import get_backend
from moe_hal.bench.contenders import Contender, ours
from moe_hal.bench.inputs import Batch, random_experts, random_normal, route_randomly
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage
from moe_hal.bench.timing import Progress


@dataclass(frozen=True)
class MemoryResult:
    """The peak of one `fused_experts` call with no gradient. `extra_bytes` is beyond its inputs and its output."""

    tokens: int
    format: str
    weights: str
    output_bytes: int
    extra_bytes: int


def bench_memory(
    layer: Layer,
    tokens: int,
    dtype: torch.dtype = torch.bfloat16,
    device: str | None = None,
    storages: Sequence[Storage] = (Storage(),),
    quantize_activations: bool = False,
    progress: Progress = lambda _: None,
) -> list[MemoryResult]:
    """A result for each way of storing the weights."""
    place = get_backend(device).device
    batch = route_randomly(random_normal((tokens, layer.hidden), dtype, place), layer)
    results = []
    for storage in storages:
        progress(f"T={tokens}: one call with {storage} weights")
        contender = ours(layer, storage, random_experts(layer, storage, dtype, place), device, quantize_activations)
        # One token loads the code and starts the threads, but cannot leave behind scratch that would hide the peak.
        contender.run(Batch._make(tensor[:1] for tensor in batch), None)
        peak = peak_bytes(partial(contender.run, batch, None), place)
        results.append(
            MemoryResult(tokens, storage.format, str(storage), batch.x.nbytes, max(peak - batch.x.nbytes, 0))
        )
    return results


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """How far memory use rises during the call: the process's resident set, or torch's allocations on a device."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        call()
        return torch.accelerator.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        raise OSError("measuring peak memory on the CPU needs Linux with glibc")
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident could be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before = _process_bytes("VmRSS")
    call()
    return _process_bytes("VmHWM") - before


def saved_for_backward(contender: Contender, batch: Batch) -> int:
    """The bytes that autograd keeps from one forward call, apart from the weights. Views count once."""
    saved = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    x, weights = batch.x.detach().requires_grad_(), batch.weights.detach().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        contender.forward(Batch(x, weights, batch.ids))
    for tensor in (*contender.experts.tensors(), *contender.factors.values()):
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())


def _process_bytes(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].removesuffix("kB"))
