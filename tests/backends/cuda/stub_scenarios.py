"""What test_cuda_launcher.py asks of a process that has loaded the stub driver. Each gives what the driver heard."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from bench_host_time import qwen3_layer
from cuda_targets import blank, blank_weight, run_experts
from stub_driver import BACKEND, stub_machine

from moe_hal import get_backend
from moe_hal.backend import empty
from moe_hal.backend.memory import allocating_with
from moe_hal.ops.router_logits import router_logits
from moe_hal_cuda import gpu, plans, table
from moe_hal_cuda.kernels.experts import fused_experts
from moe_hal_cuda.kernels.linear import linear_kernel
from moe_hal_cuda.target import COMPILER_OPTIONS

ADDRESS = ctypes.c_void_p
LISTENER = ctypes.CFUNCTYPE(
    None, ADDRESS, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint, ADDRESS, ctypes.POINTER(ADDRESS)
)
CPU = torch.device("cpu")

# They last as long as the process.
contexts, loaded, heard = ExitStack(), {}, []
machine = None


class Heard(NamedTuple):
    name: str
    function: int
    loaded_on: int
    launched_on: int
    stream: int
    grid: list
    threads: int
    parameters: list


def start():
    global machine
    machine = contexts.enter_context(stub_machine())
    contexts.enter_context(torch.no_grad())
    triton.knobs.runtime.kernel_load_end_hook.add(note_load)
    machine.library.stub_listen(note_launch)


def note_load(module, function, name, files, key):
    """A launch gives only its parameters' addresses. Their sizes are in the PTX."""
    entry = re.search(r"\.entry \w+\((.*?)\n\)", Path(files[f"{name}.ptx"]).read_text(), re.DOTALL)[1]
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", entry)
    assert len(declared) == entry.count(".param")
    loaded[function] = name, machine.device, [int(bits) // 8 * int(count or 1) for bits, count in declared]


@LISTENER
def note_launch(function, grid, threads, stream, parameters):
    name, device, sizes = loaded[function]
    values = [ctypes.string_at(parameters[place], size) for place, size in enumerate(sizes)]
    heard.append(Heard(name, function, device, machine.device, stream or 0, grid[:3], threads, values))


def launches(function, *arguments, **options):
    heard.clear()
    function(*arguments, **options)
    return list(heard)


def in_memory(argument):
    """It is never touched, so it costs nothing."""
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(in_memory, argument))
    return torch.empty_like(argument, device=CPU) if isinstance(argument, torch.Tensor) else argument


def experts_replayed_and_by_triton(tokens, form, training):
    """The launches of a plan that was made for other tensors, and those of Triton's usual way."""
    calls = []
    run_experts(SimpleNamespace(fused_experts=lambda *given: calls.append(given)), tokens, form, training=training)
    planned_for, arguments, scratch = in_memory(calls[0]), in_memory(calls[0]), []
    planned = get_backend(BACKEND).kernels.fused_experts
    planned(*planned_for)

    def allocate(shape, dtype, device):
        scratch.append(torch.empty(shape, dtype=dtype))
        return scratch[-1]

    with allocating_with(allocate):
        replayed = launches(planned, *arguments)
    usual = SimpleNamespace(
        card=gpu.gpu_of(CPU).card,
        empty=lambda shape, dtype: empty(shape, dtype, CPU),
        launch=lambda kernel, grid, *given, **options: kernel[grid](*given, **options, **COMPILER_OPTIONS),
    )
    with allocating_with(lambda shape, dtype, device: scratch.pop(0).view(dtype).view(shape)):
        return replayed, launches(fused_experts, usual, *arguments)


def a_second_decoding_step():
    layer, x = qwen3_layer(), torch.empty(1, 2048, dtype=torch.bfloat16)
    layer(x)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("it searched for its kernel again")):
        return launches(layer, x.clone())


def router_call():
    rows, weight = (torch.empty(count, 2048, dtype=torch.bfloat16) for count in (1, 128))
    (launch,) = launches(router_logits, rows, weight, device=BACKEND)
    return launch


def on_streams(streams):
    found = []
    for machine.stream in streams:
        found.append(router_call())
    return found


def on_another_device():
    """The launches for tensors on device 1 while device 0 is current, and the device that is current afterwards."""
    with mock.patch.object(machine, "tensors_device", 1):
        runner = gpu.Gpu(None)
    kernel = table.kernels(lambda device: runner, "").grouped_gemm
    call = blank(1, 2048), blank_weight("dense", 1, 128, 2048), None, None, False, blank(1, 128, dtype=torch.float32)
    return launches(kernel, *in_memory(call)) + launches(kernel, *in_memory(call)), machine.device


def from_a_thread_that_arrives_while_the_kernel_loads():
    rows, weight = (torch.empty(count, 2048, dtype=torch.bfloat16) for count in (1, 128))
    call, arrivals = partial(router_logits, rows, weight, device=BACKEND), []

    def arrive(*_):
        if not arrivals:
            arrivals.append(pool.submit(call))
            wait(arrivals, timeout=0.2)  # It must wait for this load, so the time always runs out.

    linear_kernel.device_caches.clear()
    plans.forget_plans()
    heard.clear()
    with ThreadPoolExecutor(1) as pool, mock.patch.object(triton.knobs.runtime, "kernel_load_start_hook", arrive):
        call()
        arrivals[0].result()
    return heard


def with_a_profilers_hook():
    """A launch before the hook is set, the next one, and the names that the hook was told."""
    before, names, hooks = router_call(), [], triton.knobs.runtime.launch_enter_hook
    hooks.add(hook := lambda metadata: names.append(metadata.get()["name"]))
    try:
        return before, router_call(), names
    finally:
        hooks.remove(hook)
