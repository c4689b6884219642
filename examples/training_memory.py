"""Counts the bytes that a rank keeps between steps, when FSDP2 and expert ranks train one block of a real model.

torchrun --nproc-per-node N examples/training_memory.py [--preset granite] [--device cpu]
"""

import argparse
from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import moe_hal
from moe_hal import parallel
from moe_hal.bench.presets import PRESETS, Layer, parse_layer

TOKENS, PROJECTIONS = 8, 4  # Square projections stand for the attention.


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Of the memory behind them, so that a view of something larger would show."""
    storages = [(t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(sizes: Layer, dp: int, ep: int, backend: str, device: torch.device) -> list[int]:
    """The most that any rank holds of parameters, of gradients and of AdamW's state, after a step in fp32."""
    mesh = init_device_mesh(device.type, (dp, ep), mesh_dim_names=("dp", "ep"))
    torch.manual_seed(0)
    block = nn.Sequential(
        *(nn.Linear(sizes.hidden, sizes.hidden, bias=False, device=device) for _ in range(PROJECTIONS)),
        moe_hal.MoE(sizes.hidden, sizes.width, sizes.experts, sizes.top_k, renormalize=True, device=backend),
    )
    parallel.shard_experts(block, mesh["ep"], parallel.AllToAll())
    fully_shard(block, mesh=mesh._flatten(), shard_placement_fn=parallel.expert_placement(block, mesh["dp"]))
    optimizer = torch.optim.AdamW(parallel.parameter_groups(block))
    block(torch.randn(TOKENS, sizes.hidden, device=device)).square().mean().backward()
    optimizer.step()

    parameters = list(block.parameters())
    state = [tensor for moments in optimizer.state.values() for tensor in moments.values()]
    held = torch.tensor([bytes_of(parameters), bytes_of(p.grad for p in parameters), bytes_of(state)], device=device)
    distributed.all_reduce(held, distributed.ReduceOp.MAX)
    return held.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", default="granite", type=parse_layer, help=f"{', '.join(PRESETS)}; or H,I,E,K")
    parser.add_argument("--device", default="cpu", help="a backend's name")
    args = parser.parse_args()
    with parallel.join_ranks(args.device) as device:
        ranks = distributed.get_world_size()
        for dp in (dp for dp in range(1, ranks + 1) if ranks % dp == 0):
            held = measure(args.preset, dp, ranks // dp, args.device, device)
            if distributed.get_rank() == 0:
                figures = "{:.1f} MiB of parameters, {:.1f} of gradients, {:.1f} of optimiser state"
                print(f"dp {dp}, ep {ranks // dp}:", figures.format(*(count / 2**20 for count in held)), flush=True)


if __name__ == "__main__":
    main()
