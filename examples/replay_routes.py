"""Records the routes of a sampled answer, disturbs the routers, and shows that replay restores the same experts.

python examples/replay_routes.py [--model NAME_OR_FOLDER] [--noise 0.3]
"""

import argparse

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig

import moe_hal.integrations.transformers
from moe_hal.replay import record_routes, replay_routes

TINY_QWEN = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=16,
    num_experts_per_tok=2,
)


def load_model(name: str | None) -> PreTrainedModel:
    moe_hal.integrations.transformers.register()
    if name is None:
        return AutoModelForCausalLM.from_config(TINY_QWEN, experts_implementation="moe_hal").eval()
    return AutoModelForCausalLM.from_pretrained(name, experts_implementation="moe_hal", use_safetensors=True)


def agreement(sampled: Tensor, used: Tensor) -> float:
    """The share of tokens and layers with the same set of experts. The sampler never saw a sequence's last token."""
    same = (sampled.sort().values == used.sort().values).all(2)
    return same[sampled[:, :, 0] >= 0].float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a transformers MoE model; left out, a tiny random Qwen3-MoE")
    parser.add_argument("--noise", type=float, default=0.3, help="as a fraction of the routers' standard deviation")
    parser.add_argument("--new-tokens", type=int, default=24)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = load_model(args.model)

    prompts = torch.randint(model.get_input_embeddings().num_embeddings, (4, 8))
    with record_routes(model) as sampler:
        sequences = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            min_new_tokens=args.new_tokens,
            max_new_tokens=args.new_tokens,
        )
    routes = sampler.routes
    print(f"recorded {list(routes.shape)} routes as {routes.dtype}: {routes.nbytes} bytes")

    # This stands for the optimiser steps, or the other engine's rounding, that set a trainer apart from its sampler.
    model.requires_grad_(False)
    routers = [weight for name in sampler.layers for weight in model.get_submodule(name).parameters()]
    for weight in routers:
        weight.add_(torch.randn_like(weight) * weight.std(), alpha=args.noise).requires_grad_()

    with torch.no_grad(), record_routes(model) as trainer:
        model(sequences)
    print(f"without replay: {agreement(routes, trainer.routes):.1%} of choices match the sampler's")

    with replay_routes(model, routes), record_routes(model) as trainer:
        model(sequences, labels=sequences).loss.backward()
    print(f"with replay: {agreement(routes, trainer.routes):.1%} of choices match the sampler's")
    print(f"the routers' gradient has norm {torch.nn.utils.get_total_norm([weight.grad for weight in routers]):.3g}")


if __name__ == "__main__":
    main()
