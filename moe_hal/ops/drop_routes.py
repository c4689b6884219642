"""Dropping the routes that an expert has no room for.

A dropped route to expert e is *marked* as id -2 - e. A plain -1 would not replay: the token's other weights were
renormalised with this one among them, and a row that is all -1 is routed afresh.
"""

import math
from numbers import Real

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.ops import checks
from moe_hal.ops.counting import count_routes
from moe_hal.ops.op import Op
from moe_hal.ops.pack_routes import pack_routes, route_dtype
from moe_hal.ops.plans import Call, Output
from moe_hal.ops.sort_routes import SORT_ROUTES

DROP_POLICIES = ("probs", "position")


def check_capacity(factor: float | None, policy: str) -> None:
    if factor is not None:
        if isinstance(factor, bool) or not isinstance(factor, Real):
            raise TypeError(f"capacity_factor must be a number or None, but is {type(factor).__name__}")
        if not factor > 0:
            raise ValueError(f"capacity_factor must be positive, or None to drop nothing, but is {factor}")
    checks.check_choice("drop_policy", policy, DROP_POLICIES)


def capacity(tokens: int, top_k: int, num_experts: int, factor: float) -> int:
    """The most routes that an expert takes from a call. The order of the arithmetic is Megatron's, for its rounding."""
    return math.ceil(min(tokens * top_k / num_experts * factor, tokens)) if tokens else 0


def unmarked(ids: Tensor) -> Tensor:
    """What the router chose, dropped or not."""
    ids = checks.as_ids("ids", ids, "[...]", None).value()
    return torch.where(ids < -1, -2 - ids, ids)


def only_kept(marked: Tensor) -> Tensor:
    return marked.clamp(min=-1)


def only_dropped(marked: Tensor) -> Tensor:
    """The expert of each dropped route, and -1 for the others."""
    return only_kept(-2 - marked)


def marked_dtype(num_experts: int) -> torch.dtype:
    """The last expert's mark is -1 - E, which int8 does not hold for 128 experts."""
    return route_dtype(num_experts + 1)


def pack_marked(ids: Tensor, num_experts: int) -> Tensor:
    """`pack_routes` for ids that may be marked."""
    packed = pack_routes(unmarked(ids), num_experts).to(marked_dtype(num_experts))
    return torch.where(ids < -1, -2 - packed, packed) if ids.dtype.is_signed else packed


def _validate(
    weights: Tensor, ids: Tensor, replay: Tensor | None, num_experts: int, factor: float, policy: str, device: str
) -> Call:
    chosen = checks.as_indices("ids", ids, "[B, S, K]", (None, None, None), weights)
    checks.check_floats("weights", weights, "[B, S, K]", ids.shape)
    check_capacity(factor, policy)
    given = None if replay is None else checks.as_indices("replay", replay, "[B, S, K]", ids.shape, weights)
    out, num_experts = Output(ids.shape, torch.int32), checks.check_count("num_experts", num_experts)
    return Call(_mark, (weights, chosen, given, num_experts, factor, policy, device, out), (out,))


def _mark(
    weights: Tensor,
    ids: Tensor,
    replay: Tensor | None,
    num_experts: int,
    factor: float,
    policy: str,
    device: str,
    out: Tensor,
) -> None:
    sequences, length, top_k = ids.shape
    room = ids.new_full((num_experts,), capacity(sequences * length, top_k, num_experts, factor))
    fresh = ids
    if replay is not None:
        # A replayed token keeps and loses what it did when it was recorded. The others share the room that is left.
        replayed = (replay != -1).any(2, keepdim=True) & (ids >= 0)
        room = room - count_routes(only_kept(torch.where(replayed, replay, -1)).flatten(), num_experts)
        fresh = torch.where(replayed, -1, ids)
    places = _places_in_queues(fresh, _order_of_arrival(weights.detach(), policy), num_experts, device)
    out.copy_(torch.where((fresh >= 0) & (places >= room[fresh]), -2 - ids, ids))
    if replay is not None:
        out.copy_(torch.where(replayed, replay, out))


def _order_of_arrival(weights: Tensor, policy: str) -> Tensor:
    """The routes, from the first to be served to the last. NaN ranks highest, so dropping never hides one."""
    # Position by position, as Megatron's [S, B] tokens go. Row by row, the batch's last sequences would lose all.
    order = torch.arange(weights.numel(), device=weights.device).view(weights.shape).transpose(0, 1).flatten()
    return order if policy == "position" else order[weights.flatten()[order].argsort(descending=True, stable=True)]


def _places_in_queues(ids: Tensor, order: Tensor, num_experts: int, device: str) -> Tensor:
    """For each route, how many to the same expert come before it in `order`."""
    _, ends, slots = SORT_ROUTES(ids.flatten()[order][:, None], None, num_experts, device)
    slots = torch.empty_like(slots).index_copy_(0, order, slots).view(ids.shape)
    places: Tensor = slots - functional.pad(ends[:-1], (1, 0))[ids]
    return places


# Gives `ids` with the dropped routes marked. `replay` is what the layer was told to use, with its marks.
DROP_ROUTES = Op(
    "drop_routes(Tensor weights, Tensor ids, Tensor? replay, int num_experts, float capacity_factor, str policy, "
    "str device) -> Tensor",
    _validate,
)
