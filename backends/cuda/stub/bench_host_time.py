"""Measures the CPU time that the host spends on one `MoE` call, over a driver that executes nothing.

It leaves out the real driver's own time for each launch, and torch allocates on the CPU and not on a card.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from stub_driver import BACKEND, stub_machine

from moe_hal import MoE

CALLS_A_ROUND = 200


def qwen3_layer() -> MoE:
    """Qwen3-30B-A3B's. Its weights are never touched, so they take no memory."""
    with torch.device("meta"):
        layer = MoE(2048, 768, 128, 8, device=BACKEND, dtype=torch.bfloat16)
    return layer.to_empty(device="cpu").eval()


def microseconds(call: Callable[[], object]) -> float:
    started = time.thread_time()
    for _ in range(CALLS_A_ROUND):
        call()
    return 1e6 * (time.thread_time() - started) / CALLS_A_ROUND


def microseconds_to_plan(layer: MoE, tokens: int) -> float:
    x, started = torch.empty(1, tokens, 2048, dtype=torch.bfloat16), time.thread_time()
    layer(x)
    return 1e6 * (time.thread_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15, help=f"of {CALLS_A_ROUND} calls each")
    options = parser.parse_args()
    with stub_machine(), torch.inference_mode():
        layer, x = qwen3_layer(), torch.empty(1, options.tokens, 2048, dtype=torch.bfloat16)
        layer(x)
        times = [microseconds(lambda: layer(x)) for _ in range(options.rounds)]
        planning = [microseconds_to_plan(layer, options.tokens + more) for more in range(1, 32)]
    print(f"MoE, T={options.tokens}: {statistics.median(times):.0f} µs a call ({min(times):.0f} to {max(times):.0f})")
    print(f"With a new token count: {statistics.median(planning):.0f} µs")


if __name__ == "__main__":
    main()
