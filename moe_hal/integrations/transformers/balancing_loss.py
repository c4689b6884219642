"""Makes a sharded model's own balancing loss that of the whole batch.

transformers multiplies each expert's share of the routes by its mean probability, so the loss of a batch is not the
mean of its parts' losses. Every family has a copy of the function for it, and no hook. That copy is extended, and acts
as before except inside the forward of a model whose experts are sharded.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_hal.layers.parents import instances_of
from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.ops.counting import count_routes

_FUNCTION = "load_balancing_loss_func"


class _Running(threading.local):
    """A sharded layer of the model whose forward is under way."""

    layer: Any = None


_RUNNING = _Running()


def share_balancing_loss(layers: list[nn.Module]) -> None:
    """For each model around these layers. `shard_experts` may have been given only its body."""
    for model in instances_of(PreTrainedModel):
        if "_modules" in vars(model) and (home := _home_of_loss(type(model))):
            inside = set(model.modules())
            if layer := next((layer for layer in layers if layer in inside), None):
                model.forward = _Forward(model.forward, layer, home)


def _home_of_loss(kind: type) -> str | None:
    """The Python module whose function the model's forward calls."""
    for base in kind.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", print))
        if inspect.isfunction(forward) and _FUNCTION in forward.__code__.co_names and _FUNCTION in forward.__globals__:
            home: str = forward.__globals__["__name__"]
            return home
    return None


class _Forward:
    """Stands in for a model's `forward`. A hook would not do, since PEFT calls `forward` itself."""

    __wrapped__: Callable[..., Any]  # Under this name, `inspect` finds its signature.
    layer: nn.Module

    def __init__(self, forward: Callable[..., Any], layer: nn.Module, home: str) -> None:
        self.__setstate__({"__wrapped__": forward, "layer": layer, "home": home})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _extend(state["home"])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        earlier, _RUNNING.layer = _RUNNING.layer, self.layer
        try:
            return self.__wrapped__(*arguments, **options)
        finally:
            _RUNNING.layer = earlier


@functools.cache
def _extend(home: str) -> None:
    original = getattr(sys.modules[home], _FUNCTION)
    known = _is_the_usual_loss(original)

    @functools.wraps(original)
    def load_balancing_loss(gate_logits: Any, *arguments: Any, **options: Any) -> Any:
        layer = _RUNNING.layer
        if layer is None or not isinstance(gate_logits, tuple):
            return original(gate_logits, *arguments, **options)
        if not known:
            raise ValueError(f"moe_hal cannot share the balancing loss of {home} among ranks; leave it out")
        share = _share_of_loss(layer.token_groups, gate_logits, *arguments, **options)
        return share * getattr(layer, "loss_scale", 1.0)

    setattr(sys.modules[home], _FUNCTION, load_balancing_loss)


def _share_of_loss(
    groups: tuple[str, ...],
    gate_logits: tuple[Tensor, ...],
    num_experts: int,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """The shares of the ranks in `groups` add up to the loss of all their tokens."""
    first = gate_logits[0]
    real = first.new_ones(len(first), dtype=torch.bool) if attention_mask is None else attention_mask.flatten() != 0
    real = real.to(first.device)[:, None]
    counts, probability_sums = [], []
    for logits in gate_logits:
        probs = logits.to(first.device).softmax(-1)
        counts.append(count_routes(torch.where(real, probs.topk(top_k).indices, -1).flatten(), num_experts))
        probability_sums.append(torch.where(real, probs.float(), 0).sum(0))
    load = sum_over_ranks(torch.stack(counts).sum(0), groups).float()
    rows = (load.sum() / top_k).clamp(min=1)
    return num_experts * (load / rows * torch.stack(probability_sums).sum(0) / rows).sum()


def _is_the_usual_loss(function: Callable[..., Any]) -> bool:
    """A family or a release may compute another, so it is tried on sample values."""
    with torch.device("cpu"):
        logits = tuple(torch.randn(2, 12, 5, generator=torch.Generator().manual_seed(0)).float())
        masks = (None, torch.arange(12).view(2, 6) % 5 > 0)
        try:
            return all(function(logits, 5, 2, m).isclose(_share_of_loss((), logits, 5, 2, m)) for m in masks)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return False
