"""The fused preparation, on both sides of each rule that picks it."""

import os
import subprocess
import sys

import pytest
import torch

from moe_hal import fused_experts
from moe_hal.conformance.kit import compare, inputs, kernel_calls, quantized
from moe_hal.conformance.kit.bounds import assert_same_bits

MOST_FUSED_ROUTES = 512


def general_path(x, ids, num_experts, expert_map, device):
    routes = kernel_calls.sort_routes(ids, num_experts, None, device, expert_map)
    rows = kernel_calls.gather_rows(x, routes.order, ids.shape[1], device)
    return {"rows": rows, "order": routes.order, "offsets": routes.offsets, "slots": routes.slots}


@pytest.mark.parametrize(("experts", "local"), [(1, None), (7, None), (300, 170), (5000, None)])
@pytest.mark.parametrize(
    ("tokens", "top_k"), [(1, 1), (1, 16), (1, 17), (1, 64), (1, 65), (2, 8), (64, 8), (65, 8), (512, 1), (513, 1)]
)
def test_fused_and_general_paths_give_the_same_bits(xpu, tokens, top_k, experts, local):
    arguments = {
        "x": inputs.normal(tokens, 2051 if tokens == 1 else 19, dtype=torch.float32 if local else torch.bfloat16),
        "ids": torch.randint(-1, experts, (tokens, top_k)),
        "num_experts": local or experts,
        "expert_map": local and inputs.scattered_map(experts, local),
    }
    fused = xpu.run(kernel_calls.fused_permute, **arguments)
    assert_same_bits(fused, xpu.run(general_path, **arguments), "the fused and the general path")
    compare.exactly(xpu, kernel_calls.fused_permute, **arguments)


@pytest.mark.parametrize("experts", [8, 140], ids=["tiled", "streamed"])
@pytest.mark.parametrize("format", ["dense", *quantized.FORMATS])
def test_experts_give_the_same_bits_on_both_sides_of_the_rule(xpu, format, experts):
    top_k = 8
    tokens = MOST_FUSED_ROUTES // top_k
    above = inputs.experts_arguments(tokens + 1, experts, top_k, 64, 32, torch.bfloat16, biases=True, dropped=0.1)
    if format != "dense":
        above |= {name: quantized.FORMATS[format](*above[name].shape) for name in ("w13", "w2")}
    below = above | {name: above[name][:tokens] for name in ("x", "weights", "ids")}
    general = xpu.run(fused_experts, **above)[:tokens]
    assert_same_bits(xpu.run(fused_experts, **below), general, "the fused and the general path")
    compare.by_rows(xpu, kernel_calls.fused_experts, **above)


COUNT_LAUNCHES = """
import torch, moe_hal
for tokens in (1, 64, 65):
    print("<call>", flush=True)
    moe_hal.permute(torch.ones(tokens, 8), torch.zeros(tokens, 8, dtype=torch.int32), 4, device="xpu")
"""


def test_a_small_batch_takes_one_launch(xpu):
    """By the SYCL runtime's own trace."""
    environment = os.environ | {"SYCL_UR_TRACE": "2"}
    done = subprocess.run([sys.executable, "-c", COUNT_LAUNCHES], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [trace.count("---> urEnqueueKernelLaunch") for trace in done.stdout.split("<call>")[1:]] == [1, 1, 2]
