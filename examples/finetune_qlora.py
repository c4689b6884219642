"""Fine-tunes a pretrained model's int4 experts on a text with PEFT's LoRA, and saves the adapter.

python examples/finetune_qlora.py --text FILE [--steps N] [--adapter FOLDER] [--plot loss.png]
"""

import argparse
import resource
import sys
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from peft import LoraConfig, get_peft_model
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_hal.integrations.transformers import quantize_experts, register
from moe_hal.integrations.transformers.perplexity import perplexity


def load(args: argparse.Namespace) -> Any:
    register()
    model = AutoModelForCausalLM.from_pretrained(args.model, experts_implementation="moe_hal", use_safetensors=True)
    quantize_experts(model, "int4", low_memory=True)
    # The codes ignore the cast. Without bf16 instructions, torch's bf16 backward through the dense layers is very slow.
    model.float()
    config = LoraConfig(
        r=args.rank,
        lora_alpha=2 * args.rank,
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config)


def shuffled_windows(text: str, args: argparse.Namespace) -> Tensor:
    """[windows, length] token ids. No two overlap."""
    ids = AutoTokenizer.from_pretrained(args.model)(text, add_special_tokens=False, verbose=False)["input_ids"]
    windows = torch.tensor(ids[: len(ids) - len(ids) % args.length], dtype=torch.int64).view(-1, args.length)
    return windows[torch.randperm(len(windows))]


def train(model: Any, windows: Tensor, args: argparse.Namespace) -> list[float]:
    """Each step's loss. A step takes one window."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=args.learning_rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    losses = []
    model.train()
    with Progress(console=Console(stderr=True)) as progress:
        for step in progress.track(range(args.steps), description="Training"):
            ids = windows[step % len(windows)][None]
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
            progress.console.print(f"step {step + 1} of {args.steps}: loss {losses[-1]:.3f}", highlight=False)
    model.eval()
    return losses


def plot(losses: list[float], before: float, after: float, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    axes.plot(range(1, len(losses) + 1), losses, label="training, one window a step")
    axes.plot([0, len(losses)], torch.tensor([before, after]).log(), "o", label="held out")
    axes.set(title="LoRA on int4 experts", xlabel="step", ylabel="nats per token")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def peak_gib() -> float:
    """The process's largest resident size, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a Hub name")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--length", type=int, default=128, help="tokens in a window")
    parser.add_argument("--held-out", type=int, default=8, help="windows that are never trained on")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--adapter", type=Path, default=Path("adapter"), help="a new or empty folder to save it in")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    args = parser.parse_args()
    if min(args.steps, args.length - 1, args.held_out, args.rank) < 1 or not args.learning_rate > 0:
        parser.error("--steps, --held-out, --rank and --learning-rate must be positive, and --length at least 2")
    if args.adapter.exists() and (not args.adapter.is_dir() or any(args.adapter.iterdir())):
        parser.error(f"--adapter {args.adapter} exists and would be overwritten; name a new folder")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")

    started = time.perf_counter()
    torch.manual_seed(0)
    windows = shuffled_windows(text, args)
    if len(windows) <= args.held_out:
        parser.error(f"--text must fill more than {args.held_out} windows of {args.length} tokens, not {len(windows)}")
    held_out, training = windows[: args.held_out].flatten().tolist(), windows[args.held_out :]
    model = load(args).eval()
    model.print_trainable_parameters()

    before = perplexity(model, held_out, args.length, [])
    print(f"held-out perplexity before: {before:.2f}", flush=True)
    training_started = time.perf_counter()
    losses = train(model, training, args)
    seconds = time.perf_counter() - training_started
    model.save_pretrained(args.adapter)
    after = perplexity(model, held_out, args.length, [])
    print(f"held-out perplexity after: {after:.2f}")
    plot(losses, before, after, args.plot)
    print(f"training: {seconds:.0f} s, {args.steps * args.length / seconds:.1f} tokens/s")
    print(f"in all: {time.perf_counter() - started:.0f} s, peak memory {peak_gib():.2f} GiB")
    print(f"wrote {args.adapter} and {args.plot}")


if __name__ == "__main__":
    main()
