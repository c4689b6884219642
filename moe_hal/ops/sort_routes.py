"""Sorting routes by expert, with no padding, and counting them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output
from moe_hal.reference.kernels import SortedRoutes


def count_tokens(ids: Tensor, num_experts: int, *, device: Device = None) -> Tensor:
    """How many of the routes in `ids` [T, K] go to each expert, as int64 [E]. Id -1 counts for none."""
    num_experts = checks.check_count("num_experts", num_experts)
    ends: Tensor = SORT_ROUTES(ids, None, num_experts, checks.device_name(device))[1].long()
    return ends - functional.pad(ends[:-1], (1, 0))


def sorted_routes(ids: Tensor, num_experts: int) -> Any:
    """The `Output`s of a sort with no padding, as `SortedRoutes`."""
    shapes = (ids.numel(),), (num_experts,), ids.shape
    return SortedRoutes(*(Output(shape, torch.int32) for shape in shapes))  # type: ignore[arg-type]


def whole_map(expert_map: Tensor | None, num_experts: int, beside: Tensor) -> checks.Cast | None:
    """The map of an operator whose `num_experts` is global."""
    mapping = checks.as_expert_map(expert_map, beside)
    if expert_map is not None and expert_map.shape[0] != num_experts:
        raise ValueError(f"expert_map needs an entry for each of {num_experts} experts, but has {expert_map.shape[0]}")
    return mapping


def trimmed_map(expert_map: Tensor | None, num_experts: int) -> Tensor | None:
    """Some engines end their maps with a spare entry."""
    spare = isinstance(expert_map, Tensor) and expert_map.ndim == 1 and expert_map.shape[0] > num_experts
    return expert_map[:num_experts] if spare and expert_map is not None else expert_map


def _validate(ids: Tensor, expert_map: Tensor | None, num_experts: int, device: str) -> Call:
    chosen = checks.as_ids("ids", ids, "[T, K]", (None, None))
    routes = sorted_routes(ids, checks.check_count("num_experts", num_experts, minimum=0))
    return Call("sort_routes", (chosen, checks.as_expert_map(expert_map, ids), 1, routes), routes[:3])


# Gives the order, the offsets and the slots of `SortedRoutes`. `num_experts` is the local count.
SORT_ROUTES = Op(
    "sort_routes(Tensor ids, Tensor? expert_map, SymInt num_experts, str device) -> (Tensor, Tensor, Tensor)", _validate
)
