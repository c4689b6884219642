"""Measures the memory that one rank needs to build and run its share of a real model's layer.

torchrun --nproc-per-node N examples/expert_memory.py [--preset qwen3-30b-a3b] [--device cpu]
"""

import argparse
from functools import partial

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import moe_hal
from moe_hal import parallel
from moe_hal.bench.memory import peak_bytes
from moe_hal.bench.presets import PRESETS, Layer, parse_layer

TOKENS = 8
PLANS = (parallel.AllToAll(), parallel.AllReduce("experts"), parallel.AllReduce("width"))


def build_and_run(sizes: Layer, mesh: DeviceMesh, plan: parallel.AllToAll | parallel.AllReduce, backend: str) -> None:
    with torch.device("meta"):
        layer = moe_hal.MoE(
            sizes.hidden,
            sizes.width,
            sizes.experts,
            sizes.top_k,
            renormalize=True,
            device=backend,
            dtype=torch.bfloat16,
        )
    parallel.shard_experts(layer, mesh, plan).to_empty(device=mesh.device_type)
    torch.manual_seed(0)
    layer.router.reset_parameters()
    layer.experts.reset_parameters()
    with torch.no_grad():
        layer(torch.randn(TOKENS, sizes.hidden, device=mesh.device_type, dtype=torch.bfloat16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", default="qwen3-30b-a3b", type=parse_layer, help=f"{', '.join(PRESETS)}; or H,I,E,K")
    parser.add_argument("--device", default="cpu", help="a backend's name")
    args = parser.parse_args()
    with parallel.join_ranks(args.device) as device:
        ranks = distributed.get_world_size()
        mesh = init_device_mesh(device.type, (ranks,))
        for plan in PLANS:
            build_and_run(Layer(64, 64 * ranks, ranks, 1), mesh, plan, args.device)  # Loads the code.
            rise = peak_bytes(partial(build_and_run, args.preset, mesh, plan, args.device), device)
            peak = torch.tensor(rise, device=device)
            distributed.all_reduce(peak, distributed.ReduceOp.MAX)
            if distributed.get_rank() == 0:
                print(f"{ranks} ranks, {plan}: at most {peak / 2**20:.0f} MiB a rank", flush=True)


if __name__ == "__main__":
    main()
