"""Times the fused preparation against the general path, a sort and then a gather, on the same inputs.

It runs on the card, or with MOE_HAL_EMULATE=1 on the OpenCL CPU device.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from rich.console import Console
from rich.table import Table

import moe_hal
from moe_hal.backend import composed
from moe_hal.backend.selection import Backend

# Qwen3-30B-A3B's sizes. 64 tokens are the most that the fused launch takes.
EXPERTS, TOP_K, HIDDEN = 128, 8, 2048
TOKENS = (1, 4, 16, 64)
ROUNDS, CALLS = 21, 20


def paths(backend: Backend, tokens: int) -> list[Callable[[], object]]:
    x = torch.randn(tokens, HIDDEN).to(backend.device, torch.bfloat16)
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.to(backend.device, torch.int32)
    arguments = x, ids, None, composed.empty_routes(ids, EXPERTS), x.new_empty(tokens * TOP_K, HIDDEN)
    kernels = backend.dispatcher
    return [partial(kernels.fused_permute, *arguments), partial(composed.fused_permute, kernels, *arguments)]


def microseconds(backend: Backend, call: Callable[[], object]) -> float:
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    torch.get_device_module(backend.device).synchronize()
    return (time.perf_counter() - started) / CALLS * 1e6


def main() -> None:
    torch.manual_seed(0)
    backend = moe_hal.get_backend("xpu")
    table = Table("tokens", "fused µs", "general µs", "general / fused", box=None)
    for tokens in TOKENS:
        calls = paths(backend, tokens)
        # The paths take turns, and the first round, which compiles, is dropped.
        rounds = [[microseconds(backend, call) for call in calls] for _ in range(ROUNDS + 1)][1:]
        fused, general = map(statistics.median, zip(*rounds, strict=True))
        table.add_row(str(tokens), f"{fused:.1f}", f"{general:.1f}", f"{general / fused:.2f}")
    print(f"{backend.kernels.detail}; E={EXPERTS}, K={TOP_K}, H={HIDDEN}, bf16; medians of {ROUNDS} rounds")
    Console().print(table)


if __name__ == "__main__":
    main()
