"""Trains a small byte-level MoE language model with and without balancing, and plots the loss and the experts' load.

python examples/train_lm.py [--text FILE] [--steps N] [--device cpu] [--plot balancing.png]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.nn import functional

import moe_hal

BYTES, CONTEXT, HIDDEN, HEADS, LAYERS, EXPERTS, TOP_K = 256, 64, 64, 4, 2, 16, 2
Z_LOSS_WEIGHT = 1e-3
# Each run's weight for the aux loss, and its rate for the bias.
RUNS = {"no balancing": (0.0, 0.0), "aux loss": (0.01, 0.0), "bias": (0.0, 0.01)}


class Block(nn.Module):
    def __init__(self, bias_update_rate: float, device: str) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.moe = moe_hal.MoE(
            HIDDEN, HIDDEN, EXPERTS, TOP_K, score="sigmoid", bias_update_rate=bias_update_rate, device=device
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        moe = self.moe(self.moe_norm(x), return_losses=True)
        return x + moe.output, moe.aux_loss, moe.z_loss


class LanguageModel(nn.Module):
    def __init__(self, bias_update_rate: float, device: str) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(BYTES, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(bias_update_rate, device) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and the aux and z losses averaged over the layers."""
        x, losses = self.embedding(tokens) + self.positions.weight, []
        for block in self.blocks:
            x, aux_loss, z_loss = block(x)
            losses.append(torch.stack((aux_loss, z_loss)))
        aux_loss, z_loss = torch.stack(losses).mean(0)
        return self.head(x), aux_loss, z_loss


def train(text: Tensor, aux_weight: float, bias_update_rate: float, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Each step's cross-entropy, and its loads as [steps, layers, E]. Every run sees the same batches."""
    torch.manual_seed(0)
    device = moe_hal.get_backend(args.device).device
    model = LanguageModel(bias_update_rate, args.device).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = text.unfold(0, CONTEXT + 1, 1)
    losses, loads = [], []
    for _ in range(args.steps):
        batch = windows[torch.randint(len(windows), (args.batch_size,))].to(device).long()
        logits, aux_loss, z_loss = model(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        (loss + aux_weight * aux_loss + Z_LOSS_WEIGHT * z_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        loads.append(torch.stack(list(moe_hal.rebalance(model).values())))
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), torch.stack(loads).cpu()


def relative(loads: Tensor) -> Tensor:
    """Loads as multiples of an even share."""
    return loads / loads.float().mean(-1, keepdim=True)


def last_tenth(values: Tensor) -> Tensor:
    return values[-max(len(values) // 10, 1) :]


def plot(results: dict[str, tuple[Tensor, Tensor]], path: Path) -> None:
    figure, (loss_axes, peak_axes, load_axes) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    for name, (losses, loads) in results.items():
        window = max(len(losses) // 20, 1)
        loss_axes.plot(range(window - 1, len(losses)), losses.unfold(0, window, 1).mean(1), label=name)
        peak_axes.plot(relative(loads).amax(2).mean(1), linewidth=1)
        final = relative(last_tenth(loads).sum(0)).sort(descending=True).values.mean(0)
        load_axes.plot(range(1, EXPERTS + 1), final, marker="o")
    loss_axes.set(title="Training loss, moving average", xlabel="step", ylabel="nats per byte")
    peak_axes.set(title="Busiest expert, mean of layers", xlabel="step", ylabel="load / even share")
    load_axes.set(title="Load over the last tenth of the steps", xlabel="experts, busiest first")
    load_axes.set(ylabel="load / even share", xticks=[1, *range(4, EXPERTS + 1, 4)])
    for axes in (peak_axes, load_axes):
        axes.axhline(1, color="grey", linestyle=":")
        axes.set_ylim(bottom=0)
    loss_axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file; left out, the help topics that come with Python")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", default="cpu", help="a backend's name")
    parser.add_argument("--plot", type=Path, default=Path("balancing.png"))
    args = parser.parse_args()
    if min(args.steps, args.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")
    try:
        data = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(data) <= CONTEXT:
        parser.error(f"--text must be longer than {CONTEXT} bytes, but has {len(data)}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    results = {}
    for name, (aux_weight, bias_update_rate) in RUNS.items():
        losses, loads = results[name] = train(text, aux_weight, bias_update_rate, args)
        peak = relative(last_tenth(loads).sum(0)).amax(1).mean()
        print(f"{name}: loss {losses[0]:.2f} -> {last_tenth(losses).mean():.2f}, busiest expert {peak:.2f}x its share")
    plot(results, args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
