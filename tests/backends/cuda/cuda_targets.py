"""Targets that run nothing: one notes the launches that host code asks for, and compiles them for an absent card."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from importlib import import_module
from itertools import product
from operator import attrgetter, itemgetter
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from moe_hal import Activation
from moe_hal.backend import ExpertWeights, Weight
from moe_hal.weights.operand import WeightForRoundedRows
from moe_hal_cuda import kernels, plans, table, tilings
from moe_hal_cuda.target import COMPILER_OPTIONS, H100, Card

CARDS = {
    "sm_80": Card(80, 163 * 1024, 108),
    "sm_89": Card(89, 99 * 1024, 128),
    "sm_90": H100,
    "sm_100": Card(100, 227 * 1024, 148),
}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Launch(NamedTuple):
    kernel: Any
    grid: tuple
    arguments: tuple
    options: dict

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def variant(self):
        """The GEMM kernel's compile-time choices, or None for another kernel."""
        return self.options.get("V")

    @property
    def tiling(self):
        """The GEMM kernel's tiling, or None for another kernel."""
        if self.variant is None:
            return None
        rows, columns, depth, persistent = attrgetter("rows", "columns", "depth", "persistent")(self.variant)
        splits = self.arguments[self.kernel.arg_names.index("splits")]
        return tilings.Tiling(
            rows, columns, depth, *itemgetter("num_warps", "num_stages")(self.options), splits, persistent
        )


def every_kernel():
    modules = [import_module(f"{kernels.__name__}.{found.name}") for found in iter_modules(kernels.__path__)]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def shape_of(tiling):
    """What of a tiling changes the work that a program does. The interpreter has no pipeline."""
    return tiling._replace(stages=0, splits=min(tiling.splits, 2))


def every_tiling(card):
    """The shapes that the rules can give."""
    loads = [tilings.Load(rows, rows, 128) for rows in (8, 1024, 2048, 4096, 8192)]
    kinds = [*product(("dense", "decoded"), (False, True)), *[("fp8", True)] * card.converts_fp8]
    gemms = [tilings.Gemm(load, 1536, 2048, *kind, half) for load in loads for kind in kinds for half in (False, True)]
    return {shape_of(tilings.choose(card, gemm)) for gemm in gemms}


class Recorder:
    """Notes each launch, and passes it on to `runner` if there is one."""

    def __init__(self, card, runner=None):
        self._card, self.runner, self.launches = card, runner, []
        self.kernels = table.kernels(lambda device: self, "a recorder")

    @property
    def card(self):
        return self._card

    @card.setter
    def card(self, card):
        self._card = card
        plans.forget_plans()

    def prepare(self, launch):
        return Launch(*launch)

    def run(self, steps, arguments):
        self.launches += steps
        if self.runner is not None:
            self.runner.run(list(map(self.runner.prepare, steps)), arguments)


@contextmanager
def pretending(card):
    """Triton's own launcher then specialises and compiles as it would for this card."""
    driver = mock.Mock()
    driver.get_current_device.return_value = card  # Only ever a key to Triton's table of compiled kernels.
    driver.get_current_target.return_value = GPUTarget("cuda", card.capability, 32)
    with mock.patch.object(type(triton.runtime.driver), "active", driver):
        yield


def compile_for(card, launch):
    with pretending(card):
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options, **COMPILER_OPTIONS)


def variant_of(card, launch):
    """Launches share a compiled kernel if they agree in this."""
    with pretending(card):
        binder = launch.kernel.device_caches[card][-1]
    _, specialization, options = binder(*launch.arguments, **launch.options)
    return launch.name, str(specialization), str(options)


def resources(compiled):
    """The registers, and the bytes of stack and local memory, of one thread."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {name: int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL")}


def assembler_log(compiled):
    """What ptxas says about a kernel for sm_90."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(compiled.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        return subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return blank(*shape, dtype=torch.int32)


def blank_weight(form, experts, rows, columns, dtype=BF16):
    if form == "dense":
        return Weight("dense", blank(experts, rows, columns, dtype=dtype))
    if form == "transposed":
        return Weight("dense", blank(experts, columns, rows, dtype=dtype).mT)
    if form == "fp8_by_fp8":
        return WeightForRoundedRows(*blank_weight("fp8", experts, rows, columns))
    if form == "fp8_rows_by_fp8":
        codes = blank(experts, rows, columns, dtype=torch.float8_e4m3fn)
        return WeightForRoundedRows("fp8", codes, blank(experts, rows, 1, dtype=FP32), None, 1, columns)
    if form == "fp8_row_groups_by_fp8":
        codes = blank(experts, rows, columns, dtype=torch.float8_e4m3fn)
        return WeightForRoundedRows("fp8", codes, blank(experts, rows, columns // 128, dtype=FP32), None, 1, 128)
    if form == "fp8":
        codes = blank(experts, rows, columns, dtype=torch.float8_e4m3fn)
        return Weight("fp8", codes, blank(experts, -(-rows // 128), -(-columns // 128), dtype=FP32), None, 128, 128)
    if form == "int8":
        codes = blank(experts, rows, columns, dtype=torch.int8)
        return Weight("int8", codes, blank(experts, rows, 1, dtype=dtype), None, 1, columns)
    codes = blank(experts, rows, columns // 2, dtype=torch.uint8)
    if form == "nvfp4":
        scale = blank(experts, rows, columns // 16, dtype=torch.float8_e4m3fn)
        return Weight("nvfp4", codes, scale, blank(experts, 2, dtype=FP32), 1, 16)
    if form == "mxfp4":
        return Weight("mxfp4", codes, blank(experts, rows, columns // 32, dtype=torch.uint8), None, 1, 32)
    grid = experts, rows, columns // 128
    return Weight("int4", codes, blank(*grid, dtype=dtype), blank(*grid, dtype=torch.uint8), 1, 128)


def run_experts(kernels, tokens, form="dense", dtype=BF16, hidden=2048, width=768, activation="silu", training=False):
    """The experts of Qwen3-30B-A3B, unless told otherwise."""
    activation = Activation("gpt_oss", 7.0, True) if activation == "gpt_oss" else Activation(activation)
    projected = activation.projections * width
    w13, w2 = blank_weight(form, 128, projected, hidden, dtype), blank_weight(form, 128, hidden, width, dtype)
    biases = (blank(128, projected), blank(128, hidden)) if activation.interleaved else (None, None)
    x, preactivation = blank(tokens, hidden, dtype=dtype), blank(tokens * 8, projected, dtype=dtype)
    experts, routes = ExpertWeights(w13, w2, *biases, activation), (blank(tokens, 8, dtype=FP32), ints(tokens, 8))
    kernels.fused_experts(x, experts, *routes, None, x, preactivation if training else None)
