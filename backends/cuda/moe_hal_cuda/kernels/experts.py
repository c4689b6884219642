"""The fused experts, in four launches: the sort, the GEMM that gathers and activates, the second GEMM, and the sum."""

from torch import Tensor

from moe_hal.backend import ExpertWeights
from moe_hal_cuda.kernels.gemm import FirstLayer, multiply
from moe_hal_cuda.kernels.rows import combine_rows
from moe_hal_cuda.kernels.schedule import empty_schedule
from moe_hal_cuda.kernels.sorting import empty_routes, sort_routes
from moe_hal_cuda.target import MOST_ROWS, Target
from moe_hal_cuda.tilings import Load


def fused_experts(
    target: Target,
    x: Tensor,
    experts: ExpertWeights,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
    preactivation: Tensor | None,
) -> object:
    w13, w2, b13, b2, activation = experts
    (num_experts, hidden_size, width), num_routes = w2.shape, ids.numel()
    if num_routes > MOST_ROWS:
        return NotImplemented
    routes = empty_routes(target, ids, num_experts)
    load = Load(num_routes, _likely_local_routes(ids, expert_map, num_experts), num_experts)
    schedule = empty_schedule(target, load)
    sort_routes(target, ids, expert_map, 1, routes, schedule)

    hidden = target.empty((num_routes, width), x.dtype)
    first_layer = FirstLayer(routes.order, ids.shape[1], activation, preactivation)
    multiply(target, x, w13, b13, schedule, hidden, zero_tail=preactivation is not None, first_layer=first_layer)
    rows = target.empty((num_routes, hidden_size), x.dtype)
    multiply(target, hidden, w2, b2, schedule, rows, zero_tail=False)
    combine_rows(target, rows, routes.slots, weights, out)
    return None


def _likely_local_routes(ids: Tensor, expert_map: Tensor | None, num_experts: int) -> int:
    """A map keeps the local experts' share of the routes. But a token sent to this card has at least one here."""
    all_experts = num_experts if expert_map is None else max(expert_map.shape[0], num_experts)
    return max(ids.shape[0], ids.numel() * num_experts // all_experts)
