"""Trains a small DeepSeek-V3-style model with FSDP2, expert ranks and pipeline stages.

torchrun --nproc-per-node 4 examples/train_deepseek.py --dp 2 --ep 2 [--pp P] [--inductor] [--save DIR] [--resume DIR]

With plain `python`, it trains the same model on the same batches in one process.
"""

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

import moe_hal
from moe_hal import parallel

BYTES, CONTEXT, HIDDEN, HEADS, WIDTH, EXPERTS, TOP_K = 256, 32, 64, 4, 32, 16, 4
MICROBATCHES, SEQUENCES = 4, 8  # A step's micro-batches, and the sequences of each, which a stage's ranks divide.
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
            self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES, bias=False))

    def forward(self, x: Tensor, balance_loss: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        if self.is_first:
            x = self.embedding(x) + self.positions.weight
        for block in self.blocks.values():
            x, block_loss = block(x)
            balance_loss = balance_loss + block_loss[None]
        return self.head(x) if self.is_last else x, balance_loss


def mean_loss(outputs: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
    """Over this rank's tokens, as in one process. FSDP averages the ranks' gradients; micro-batches add up."""
    logits, balance_loss = outputs
    entropy = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return (entropy + SEQUENCE_LOSS_WEIGHT * balance_loss[0]) / MICROBATCHES


def pipeline(model: Stage, mesh: DeviceMesh, sequences: int, device: torch.device) -> Schedule1F1B:
    def floats(*shape: int) -> Tensor:
        return torch.empty(shape, device=device, requires_grad=True)

    # Without these shapes, torch would find them by a trial forward and backward, which the experts' loads would count.
    tokens = torch.empty(sequences, CONTEXT, dtype=torch.int64, device=device)
    inputs = (tokens,) if model.is_first else (floats(sequences, CONTEXT, HIDDEN), floats(1))
    outputs = (floats(sequences, CONTEXT, BYTES if model.is_last else HIDDEN), floats(1))
    stage = PipelineStage(model, mesh.get_local_rank(), mesh.size(), device, inputs, outputs, group=mesh.get_group())
    return Schedule1F1B(stage, MICROBATCHES, loss_fn=mean_loss, scale_grads=False)


def backward(model: Stage, schedule: Schedule1F1B | None, batch: Tensor) -> list[Tensor]:
    """Accumulates the gradients of `batch` [micro-batches, sequences, bytes]. The last stage gets its losses."""
    inputs, targets, losses = batch[..., :-1].contiguous(), batch[..., 1:].contiguous(), []
    if schedule is None:
        for microbatch in range(MICROBATCHES):
            losses.append(mean_loss(model(inputs[microbatch]), targets[microbatch]))
            losses[-1].backward()
    elif model.is_first:
        schedule.step(inputs.flatten(0, 1))
    else:
        schedule.step(target=targets.flatten(0, 1) if model.is_last else None, losses=losses)
    return losses


def distribute(model: Stage, mesh: DeviceMesh, token_mesh: DeviceMesh, static_tokens: int | None) -> None:
    """The experts are divided over "ep", and each share again over "dp". All else is sharded over both."""
    parallel.shard_experts(model, mesh["ep"], parallel.AllToAll(static_tokens))
    placement = parallel.expert_placement(model, mesh["dp"]) if mesh["dp"].size() > 1 else None
    for block in model.blocks.values():
        fully_shard(block, mesh=token_mesh, shard_placement_fn=placement)
    fully_shard(model, mesh=token_mesh)


class Checkpoint:
    """What `dcp` saves and loads. With an entry for each parameter, it fits any mesh and any division into stages."""

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def __init__(self, model: Stage, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer, self.step = model, optimizer, 0

    def state_dict(self) -> dict[str, Any]:
        weights, moments = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": weights, "optimizer": moments, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=self.options)
        self.step = state["step"]


def batch_of(step: int, rank: int, ranks: int) -> Tensor:
    """This rank's bytes of a step, as [micro-batches, sequences, bytes]."""
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    windows, sampler = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(step)
    starts = torch.randint(len(windows), (MICROBATCHES, ranks, SEQUENCES // ranks), generator=sampler)
    return windows[starts[:, rank]].long()


def train(args: argparse.Namespace, device: torch.device, mesh: DeviceMesh | None) -> None:
    token_mesh = mesh["dp", "ep"]._flatten("tokens") if mesh else None
    stage, rank = (mesh["pp"].get_local_rank(), token_mesh.get_local_rank()) if mesh else (0, 0)
    ranks = args.dp * args.ep
    model = Stage(stage, args).to(device)
    if mesh:
        distribute(model, mesh, token_mesh, SEQUENCES // ranks * CONTEXT if args.balanced else None)
    for block in model.blocks.values() if args.inductor else ():
        block.compile(fullgraph=True)  # So a graph break would be an error.
    schedule = pipeline(model, mesh["pp"], SEQUENCES // ranks, device) if args.pp > 1 else None
    optimizer = torch.optim.AdamW(parallel.parameter_groups(model), lr=3e-3)
    checkpoint = Checkpoint(model, optimizer)
    if args.resume:
        dcp.load({"run": checkpoint}, checkpoint_id=args.resume, no_dist=not mesh)

    for step in range(checkpoint.step + 1, args.steps + 1):
        losses = backward(model, schedule, batch_of(step, rank, ranks).to(device))
        if mesh:
            norm = parallel.clip_grad_norm_(model, 1.0, stages=mesh.get_group("pp"))
        else:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        *_, load = moe_hal.rebalance(model).values()
        checkpoint.step = step

        if model.is_last:
            loss = torch.stack(losses).detach().sum() / ranks
            if mesh:
                distributed.all_reduce(loss, group=token_mesh.get_group())
            if rank == 0:
                loads = f"last layer's loads {load.min()} to {load.max()}"
                print(f"step {step}: loss {loss:.6f}, gradient norm {norm:.6f}, {loads}", flush=True)
    if args.save:
        dcp.save({"run": checkpoint}, checkpoint_id=args.save, no_dist=not mesh)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pp", type=int, default=1, help="pipeline stages")
    parser.add_argument("--dp", type=int, default=1, help="groups of expert ranks, which shard the experts again")
    parser.add_argument("--ep", type=int, default=1, help="ranks that share each stage's experts")
    parser.add_argument("--steps", type=int, default=20, help="the last step to take")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--inductor", action="store_true", help="compile each block as one graph")
    parser.add_argument("--balanced", action="store_true", help="for benchmarks: even routing and static shapes")
    parser.add_argument("--device", default="cpu", help="a backend's name")
    parser.add_argument("--save", metavar="DIR", help="write a checkpoint after the last step")
    parser.add_argument("--resume", metavar="DIR", help="go on from a checkpoint, which any mesh may have written")
    args = parser.parse_args(arguments)
    if min(args.pp, args.dp, args.ep, args.steps, args.layers) < 1:
        parser.error("--pp, --dp, --ep, --steps and --layers must be at least 1")
    if args.pp > min(args.layers, MICROBATCHES):
        parser.error(f"--pp can be at most --layers, and at most the {MICROBATCHES} micro-batches")
    if SEQUENCES % (args.dp * args.ep):
        parser.error(f"--dp times --ep must divide the {SEQUENCES} sequences of a micro-batch")
    ranks = args.pp * args.dp * args.ep
    if int(os.environ.get("WORLD_SIZE", "1")) != ranks:
        parser.error(f"--pp {args.pp} --dp {args.dp} --ep {args.ep} needs: torchrun --nproc-per-node {ranks}")
    try:
        moe_hal.get_backend(args.device)
    except (ValueError, moe_hal.BackendUnavailableError) as error:
        parser.error(str(error))
    return args


def mesh_for(args: argparse.Namespace, device: torch.device) -> DeviceMesh:
    return init_device_mesh(device.type, (args.pp, args.dp, args.ep), mesh_dim_names=("pp", "dp", "ep"))


def main() -> None:
    args = parse()
    if args.pp * args.dp * args.ep == 1:
        train(args, moe_hal.get_backend(args.device).device, None)
    else:
        with parallel.join_ranks(args.device) as device:
            train(args, device, mesh_for(args, device))


if __name__ == "__main__":
    main()
