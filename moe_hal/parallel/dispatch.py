"""Sends tokens to the ranks that hold their experts, and brings the results back.

A token goes to a rank once, however many of its experts are there, and comes back as one partial sum. Only on arrival
is it copied for each route. So the traffic is at most min(K, ranks) rows a token, and a rank's memory follows the
routes that it really serves.

Every rank runs the same collectives in the same order, with or without tokens, so nothing here branches on a size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_hal.ops import checks
from moe_hal.ops.combine import COMBINE
from moe_hal.ops.counting import count_routes
from moe_hal.ops.drop_routes import capacity
from moe_hal.ops.gather_rows import GATHER_ROWS
from moe_hal.ops.sort_routes import SORT_ROUTES
from moe_hal.parallel.collectives import Ranks, all_to_all, apply, signature

_SIGNATURES = 32


class Traffic(NamedTuple):
    """The rows that this rank sends to each rank and receives from each, and the routes that its experts serve.

    Attributes:
        most_tokens: If given, the sizes are upper bounds for calls of up to so many tokens, and padding fills them.
    """

    sent: list[int]
    received: list[int]
    routes: int
    most_tokens: int | None = None


class Dispatch(NamedTuple):
    """One rank's view of a layer.

    Attributes:
        experts_per_rank: Expert e lies on rank e // experts_per_rank.
        fixed: The traffic of every call, if it is known beforehand.
        device: The backend, as the ops take it.
    """

    ranks: Ranks
    experts_per_rank: int
    fixed: Traffic | None
    device: str


def fixed_traffic(
    tokens: int, top_k: int, capacity_factor: float | None, num_experts: int, experts_per_rank: int, ranks: Ranks
) -> Traffic:
    """The traffic under `static_tokens`: the most that a capacity lets through, or else that of balanced routing."""
    if capacity_factor is None:
        return _balanced_traffic(tokens, top_k, num_experts, experts_per_rank, ranks)
    routes = min(capacity(tokens, top_k, num_experts, capacity_factor) * experts_per_rank, tokens * top_k)
    rows = [min(tokens, routes)] * ranks.size
    return Traffic(rows, rows, routes * ranks.size, tokens)


def _balanced_traffic(tokens: int, top_k: int, num_experts: int, experts_per_rank: int, ranks: Ranks) -> Traffic:
    """The traffic when every rank has `tokens` tokens, and sends route r to expert r mod E."""
    ids = torch.arange(tokens * top_k, device="cpu").view(tokens, top_k) % num_experts
    counts = count_routes(ids // experts_per_rank, ranks.size)
    sent = (counts > 0).sum(0).tolist()
    return Traffic(sent, [sent[ranks.rank]] * ranks.size, int(counts[:, ranks.rank].sum()) * ranks.size)


def dispatch_and_combine(
    dispatch: Dispatch,
    local_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    expert_map: Tensor,
    layer: Tensor,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
) -> Tensor:
    """What `fused_experts` gives with all the experts, when `local_experts(x, weights, ids)` runs only this rank's.

    `layer` is a number that tells this layer from the model's others.
    """
    ranks, experts_per_rank, fixed, device = dispatch
    top_k = ids.shape[1]
    counts = count_routes(ids // experts_per_rank, ranks.size)
    traffic = fixed or _measure_traffic(counts, layer * _SIGNATURES + signature(x, weights), ranks)
    sent, received, routes, most_tokens = traffic

    if most_tokens is None:
        if fixed is not None:
            torch._assert_async((ids >= 0).all(), "with static_tokens, set capacity_factor before shard_experts")
        destinations = torch.where(counts > 0, torch.arange(ranks.size, device=x.device), -1)
        order, slots = _select(destinations, None, ranks.size, sum(sent), device)
    else:
        _check_bounds(counts, most_tokens, routes // ranks.size)
        order, slots = _select_into_runs(counts > 0, sent[0])
    # Ids travel as floats beside their weights, which saves a collective. fp32 is exact up to 2^24. They are one higher
    # on the way, so that the zeros of padding arrive as no expert.
    routing = torch.stack((weights, (ids + 1).to(weights.dtype)), dim=2).flatten(1)
    guests = all_to_all(apply(_Spread, x, order, slots, device), sent, received, ranks.group)
    routing = all_to_all(apply(_Spread, routing, order, slots, device), sent, received, ranks.group)

    routing = routing.view(sum(received) * top_k, 2)
    guest_ids = routing.detach()[:, 1].int().view(sum(received), top_k) - 1
    route_order, route_slots = _select(guest_ids, expert_map, experts_per_rank, routes, device)
    rows = apply(_Spread, guests, route_order, route_slots, device)
    routing = apply(_Spread, routing, route_order, route_slots.view(sum(received) * top_k, 1), device)
    rows = local_experts(rows, routing[:, :1], routing.detach()[:, 1:].int() - 1)
    guests = apply(_Collect, rows, route_order, route_slots, device)

    return apply(_Collect, all_to_all(guests, received, sent, ranks.group), order, slots, device)


def _measure_traffic(counts: Tensor, call: Tensor, ranks: Ranks) -> Traffic:
    """`counts` [T, ranks] are each token's routes to each rank. This is the layer's one wait for the device."""
    ones = [1] * ranks.size
    outgoing = torch.stack(((counts > 0).sum(0), counts.sum(0), call.expand(ranks.size)), dim=1)
    incoming = all_to_all(outgoing, ones, ones, ranks.group)
    totals = torch.stack((incoming[:, 1].sum(), (incoming[:, 2] != call).sum()))
    *sizes, routes, disagreements = torch.cat((outgoing[:, 0], incoming[:, 0], totals)).tolist()
    torch._check(
        disagreements == 0,
        lambda: (
            "the ranks are calling different layers, or their inputs differ in dtype, requires_grad or grad mode; "
            "make them alike, empty ones too"
        ),
    )
    # The compiler cannot see these values, and needs to be told what the operators would otherwise ask.
    for size in (*sizes, routes):
        torch._check(size >= 0)
    torch._check(routes < checks.INT32_MAX)
    return Traffic(sizes[: ranks.size], sizes[ranks.size :], routes)


def _select(ids: Tensor, expert_map: Tensor | None, num_ids: int, kept: int, device: str) -> tuple[Tensor, Tensor]:
    """The `kept` entries of `ids` that are not -1, by rising id; and each entry's place among them."""
    torch._check(ids.numel() < checks.INT32_MAX, lambda: "int32 must index a rank's routes; split the batch")
    order, _, slots = SORT_ROUTES(ids, expert_map, num_ids, device)
    torch._check(kept <= order.shape[0])
    return order.narrow(0, 0, kept), slots


def _check_bounds(counts: Tensor, most_tokens: int, most_routes: int) -> None:
    if counts.shape[0] > most_tokens:
        raise ValueError(f"static_tokens is {most_tokens}, but this call has {counts.shape[0]} tokens")
    torch._assert_async(
        (counts.sum(0) <= most_routes).all(),
        "these routes exceed the capacity that static_tokens made room for; they were replayed from other batches, or "
        "capacity_factor was raised after sharding. Leave static_tokens out",
    )


def _select_into_runs(wanted: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Like `_select`, for `wanted` [T, ranks], but each rank's run has `length` entries, and -1 fills it."""
    (tokens, ranks), device = wanted.shape, wanted.device
    slots = torch.where(wanted, wanted.cumsum(0) - 1 + length * torch.arange(ranks, device=device), -1)
    entries = torch.arange(tokens * ranks, device=device)
    # Slot -1 lands in a spare first entry.
    return entries.new_full((1 + ranks * length,), -1).scatter(0, slots.flatten() + 1, entries)[1:].int(), slots.int()


class _Spread(torch.autograd.Function):
    """Copies a row into each of its slots. They all differ, so this and `_Collect` are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, slots: Tensor, device: str) -> Any:
        ctx.save_for_backward(slots)
        ctx.device = device
        return GATHER_ROWS(x, order, slots.shape[1], device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return COMBINE(grad, ctx.saved_tensors[0], None, ctx.device), None, None, None


class _Collect(torch.autograd.Function):
    """Sums the rows in each token's slots."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, slots: Tensor, device: str) -> Any:
        ctx.save_for_backward(order)
        ctx.choices, ctx.device = slots.shape[1], device
        return COMBINE(rows, slots, None, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return GATHER_ROWS(grad, ctx.saved_tensors[0], ctx.choices, ctx.device), None, None, None
