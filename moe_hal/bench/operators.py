"""Times the operators around the experts, beside the plain PyTorch that a model would otherwise use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import moe_hal
from moe_hal.bench.inputs import random_logits, random_normal
from moe_hal.bench.layer import LayerSettings
from moe_hal.bench.presets import Layer
from moe_hal.bench.timing import Progress, Spread, interleave, spread, time_call

BLOCK_SIZE = 16

Results = Sequence[Tensor]


@dataclass(frozen=True)
class OperatorResult:
    """Seconds for one operator at one token count.

    Attributes:
        copy: For an operator that moves rows, a copy of the [N, H] rows into a fresh tensor.
    """

    tokens: int
    operator: str
    ours: Spread
    plain: Spread
    copy: Spread | None


class _Inputs(NamedTuple):
    x: Tensor
    logits: Tensor
    weights: Tensor
    ids: Tensor
    rows: Tensor
    offsets: Tensor
    slots: Tensor


def bench_operators(settings: LayerSettings, progress: Progress = lambda _: None) -> list[OperatorResult]:
    """A result for each token count and operator, in inference mode.

    Raises:
        ValueError: Our result and plain PyTorch's differ.
    """
    with torch.inference_mode():
        return [result for tokens in settings.tokens for result in _bench_tokens(settings, tokens, progress)]


def _bench_tokens(settings: LayerSettings, tokens: int, progress: Progress) -> Iterator[OperatorResult]:
    layer, device = settings.layer, settings.device
    place = moe_hal.get_backend(device).device
    x = random_normal((tokens, layer.hidden), settings.dtype, place)
    weight = random_normal((layer.experts, 2 * layer.width, layer.hidden), settings.dtype, place, layer.hidden**-0.5)

    def draw() -> _Inputs:
        logits = random_logits(tokens, layer, place, settings.skewed)
        routing = moe_hal.route(logits, layer.top_k, device=device)
        return _Inputs(x, logits, *routing, *moe_hal.permute(x, routing.ids, layer.experts, device=device))

    for name, calls in _contests(layer, weight, device).items():
        progress(f"T={tokens}: checking {name}")
        inputs = draw()
        _check(name, calls[0](inputs), calls[1](inputs))
        seconds: list[list[float]] = [[] for _ in calls]
        for number, which in interleave(range(len(calls)), settings.rounds, settings.seconds):
            progress(f"T={tokens}: {name}, round {number}")
            seconds[which].append(time_call(partial(calls[which], draw()), place))
        ours, plain, *copy = map(spread, seconds)
        yield OperatorResult(tokens, name, ours, plain, copy[0] if copy else None)


def _contests(layer: Layer, weight: Tensor, device: str | None) -> dict[str, list[Callable[[_Inputs], Results]]]:
    """For each operator: ours, plain PyTorch, and perhaps a copy."""
    experts, top_k = layer.experts, layer.top_k
    return {
        "route": [lambda i: moe_hal.route(i.logits, top_k, device=device), lambda i: plain_route(i.logits, top_k)],
        "align": [lambda i: moe_hal.align(i.ids, experts, BLOCK_SIZE, device=device), lambda i: _align(i.ids, experts)],
        "permute": [
            lambda i: moe_hal.permute(i.x, i.ids, experts, device=device),
            lambda i: _permute(i.x, i.ids, experts),
            lambda i: [i.rows.clone()],
        ],
        "grouped_gemm": [
            lambda i: [moe_hal.grouped_gemm(i.rows, weight, i.offsets, device=device)],
            lambda i: [torch.nn.functional.grouped_mm(i.rows, weight.mT, offs=i.offsets)],
        ],
        "combine": [
            lambda i: [moe_hal.combine(i.rows, i.slots, i.weights, device=device)],
            lambda i: [(i.rows[i.slots] * i.weights[:, :, None]).sum(1).to(i.rows.dtype)],
            lambda i: [i.rows.clone()],
        ],
    }


def _check(name: str, ours: Results, plain: Results) -> None:
    for found, expected in zip(ours, plain, strict=True):
        if found.is_floating_point():
            error = (found.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
            agrees = bool(error.max() <= max(2 * torch.finfo(found.dtype).eps, 1e-5))
        else:
            # Two scores may tie to within rounding, and then swap.
            agrees = bool((found != expected).float().mean() <= (1e-3 if name == "route" else 0))
        if not agrees:
            raise ValueError(f"moe_hal's {name} and plain PyTorch differ, so nothing was timed")


def plain_route(logits: Tensor, top_k: int) -> Results:
    weights, ids = logits.softmax(1, dtype=torch.float32).topk(top_k)
    return weights / weights.sum(1, keepdim=True), ids


def _align(ids: Tensor, num_experts: int) -> Results:
    experts, routes = ids.flatten().sort(stable=True)
    counts = torch.bincount(experts, minlength=num_experts)
    padding = -counts % BLOCK_SIZE
    ends = (counts + padding).cumsum(0)
    count = len(routes)
    blocks = -(-(count + min(num_experts, count) * (BLOCK_SIZE - 1)) // BLOCK_SIZE)
    order = routes.new_full((blocks * BLOCK_SIZE,), count)
    order[torch.arange(count, device=ids.device) + (padding.cumsum(0) - padding)[experts]] = routes
    owners = torch.searchsorted(ends, torch.arange(0, len(order), BLOCK_SIZE, device=ids.device), right=True)
    return order, torch.where(owners < num_experts, owners, -1), ends[-1:]


def _permute(x: Tensor, ids: Tensor, num_experts: int) -> Results:
    experts, routes = ids.flatten().sort(stable=True)
    slots = torch.empty_like(routes).scatter_(0, routes, torch.arange(len(routes), device=ids.device))
    return x[routes // ids.shape[1]], torch.bincount(experts, minlength=num_experts).cumsum(0), slots.view(ids.shape)
