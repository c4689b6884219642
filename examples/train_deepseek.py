"""Trains a small DeepSeek-V3-style model over pipeline stages and expert ranks.

torchrun --nproc-per-node 4 examples/train_deepseek.py --pp 2 --ep 2 [--steps S] [--inductor] [--balanced] [--device D]

With plain `python`, it trains the same model on the same batches in one process.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

import moe_hal
from moe_hal import parallel

BYTES, CONTEXT, HIDDEN, HEADS, WIDTH, EXPERTS, TOP_K = 256, 32, 64, 4, 32, 16, 4
MICROBATCHES, SEQUENCES = 4, 8  # A step's micro-batches, and the sequences of each, which the expert ranks divide.
SEQUENCE_LOSS_WEIGHT = 1e-3


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.moe = moe_hal.MoE(
            HIDDEN,
            WIDTH,
            EXPERTS,
            TOP_K,
            score="sigmoid",
            scale=2.5,
            groups=moe_hal.Groups(count=4, keep=2),
            bias_update_rate=0.01,
            num_shared_experts=1,
            balanced=args.balanced,
            device=args.device,
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        moe = self.moe(self.moe_norm(x), return_losses=True)
        return x + moe.output, moe.sequence_aux_loss


class Stage(nn.Module):
    """A run of the model's blocks. The balancing loss passes from stage to stage beside the hidden states."""

    def __init__(self, index: int, args: argparse.Namespace) -> None:
        super().__init__()
        self.is_first, self.is_last = index == 0, index == args.pp - 1
        # Each part has its own seed, so the model does not depend on how it is divided.
        if self.is_first:
            torch.manual_seed(0)
            self.embedding, self.positions = nn.Embedding(BYTES, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        self.blocks = nn.ModuleDict()
        for layer in range(args.layers * index // args.pp, args.layers * (index + 1) // args.pp):
            torch.manual_seed(1 + layer)
            self.blocks[str(layer)] = Block(args)
        if self.is_last:
            torch.manual_seed(1 + args.layers)
            self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES))

    def forward(self, x: Tensor, balance_loss: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        if self.is_first:
            x = self.embedding(x) + self.positions.weight
        for block in self.blocks.values():
            x, block_loss = block(x)
            balance_loss = balance_loss + block_loss[None]
        return self.head(x) if self.is_last else x, balance_loss


def share_of_loss(outputs: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
    """The shares of all micro-batches and expert ranks add up to the step's loss."""
    logits, balance_loss = outputs
    entropy = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return (entropy / (SEQUENCES * CONTEXT) + SEQUENCE_LOSS_WEIGHT * balance_loss[0]) / MICROBATCHES


def pipeline(model: Stage, mesh: DeviceMesh, sequences: int, device: torch.device) -> Schedule1F1B:
    def floats(*shape: int) -> Tensor:
        return torch.empty(shape, device=device, requires_grad=True)

    # Without these shapes, torch would find them by a trial forward and backward, which the experts' loads would count.
    tokens = torch.empty(sequences, CONTEXT, dtype=torch.int64, device=device)
    inputs = (tokens,) if model.is_first else (floats(sequences, CONTEXT, HIDDEN), floats(1))
    outputs = (floats(sequences, CONTEXT, BYTES if model.is_last else HIDDEN), floats(1))
    stage = PipelineStage(model, mesh.get_local_rank(), mesh.size(), device, inputs, outputs, group=mesh.get_group())
    return Schedule1F1B(stage, MICROBATCHES, loss_fn=share_of_loss, scale_grads=False)


def backward(model: Stage, schedule: Schedule1F1B | None, batch: Tensor) -> list[Tensor]:
    """Accumulates the gradients of `batch` [micro-batches, sequences, bytes]. The last stage gets its losses."""
    inputs, targets, losses = batch[..., :-1].contiguous(), batch[..., 1:].contiguous(), []
    if schedule is None:
        for microbatch in range(MICROBATCHES):
            losses.append(share_of_loss(model(inputs[microbatch]), targets[microbatch]))
            losses[-1].backward()
    elif model.is_first:
        schedule.step(inputs.flatten(0, 1))
    else:
        schedule.step(target=targets.flatten(0, 1) if model.is_last else None, losses=losses)
    return losses


def train(args: argparse.Namespace, device: torch.device, mesh: DeviceMesh | None) -> None:
    stage, rank = mesh.get_coordinate() if mesh else (0, 0)
    sequences = SEQUENCES // args.ep
    model = Stage(stage, args).to(device)
    if mesh:
        static_tokens = sequences * CONTEXT if args.balanced else None
        parallel.shard_experts(model, mesh["ep"], parallel.AllToAll(static_tokens))
    if args.inductor:
        model.compile(fullgraph=True)  # So a graph break would be an error.
    schedule = pipeline(model, mesh["pp"], sequences, device) if args.pp > 1 else None
    optimizer = torch.optim.AdamW(parallel.parameter_groups(model), lr=3e-3)

    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    windows, sampler = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(0)
    for step in range(1, args.steps + 1):
        starts = torch.randint(len(windows), (MICROBATCHES, args.ep, sequences), generator=sampler)
        losses = backward(model, schedule, windows[starts[:, rank]].to(device).long())
        if mesh:
            parallel.sum_gradients(model)
            parallel.clip_grad_norm_(model, 1.0, stages=mesh.get_group("pp"))
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        *_, load = moe_hal.rebalance(model).values()

        if model.is_last:
            loss = torch.stack(losses).detach().sum()
            if mesh:
                distributed.all_reduce(loss, group=mesh.get_group("ep"))
            if rank == 0:
                print(f"step {step}: loss {loss:.6f}, last layer's loads {load.min()} to {load.max()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pp", type=int, default=1, help="pipeline stages")
    parser.add_argument("--ep", type=int, default=1, help="ranks that share each stage's experts")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--inductor", action="store_true", help="compile each stage as one graph")
    parser.add_argument("--balanced", action="store_true", help="for benchmarks: even routing and static shapes")
    parser.add_argument("--device", default="cpu", help="a backend's name")
    args = parser.parse_args()
    if min(args.pp, args.ep, args.steps, args.layers) < 1:
        parser.error("--pp, --ep, --steps and --layers must be at least 1")
    if args.pp > min(args.layers, MICROBATCHES):
        parser.error(f"--pp can be at most --layers, and at most the {MICROBATCHES} micro-batches")
    if SEQUENCES % args.ep:
        parser.error(f"--ep must divide the {SEQUENCES} sequences of a micro-batch")
    ranks = args.pp * args.ep
    if int(os.environ.get("WORLD_SIZE", "1")) != ranks:
        parser.error(f"--pp {args.pp} --ep {args.ep} needs: torchrun --nproc-per-node {ranks}")
    try:
        backend = moe_hal.get_backend(args.device)
    except (ValueError, moe_hal.BackendUnavailableError) as error:
        parser.error(str(error))

    if ranks == 1:
        train(args, backend.device, None)
    else:
        with parallel.join_ranks(args.device) as device:
            train(args, device, init_device_mesh(device.type, (args.pp, args.ep), mesh_dim_names=("pp", "ep")))


if __name__ == "__main__":
    main()
