"""The ops that sort routes and move rows."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.composed import empty_routes
from moe_hal.backend.contract import SortedRoutes
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.memory import empty
from moe_hal.reference.formulas import widen
from moe_hal.torch_ops.gemm import sum_runs
from moe_hal.torch_ops.library import define, differentiate

Tensors = tuple[Tensor, ...]


def aligned_blocks(num_routes: int, busy_experts: int, block_size: int) -> int:
    """How many blocks the routes can need, when each expert that has any pads its last block."""
    return (num_routes + (busy_experts + 1) * (block_size - 1)) // block_size


def _align_outputs(ids: Tensor, expert_map: object, num_experts: int, block_size: int) -> Tensors:
    blocks = aligned_blocks(ids.numel(), torch.sym_min(num_experts, ids.numel()), block_size)
    return tuple(empty((size,), torch.int32, ids.device) for size in (blocks * block_size, blocks, 1))


def _run_align(
    kernels: Dispatcher, results: Tensors, ids: Tensor, expert_map: Tensor | None, num_experts: int, block_size: int
) -> None:
    order, block_experts, length = results
    offsets, slots = empty((num_experts,), torch.int32, ids.device), empty(ids.shape, torch.int32, ids.device)
    kernels.sort_routes(ids, expert_map, block_size, SortedRoutes(order, offsets, slots, block_experts, length))


align = define(
    "align(Tensor ids, Tensor? expert_map, SymInt num_experts, int block_size, str device) -> (Tensor, Tensor, Tensor)",
    _align_outputs,
    _run_align,
)


def _sort_outputs(ids: Tensor, expert_map: object, num_experts: int) -> Tensors:
    routes = empty_routes(ids, num_experts)
    return routes.order, routes.offsets, routes.slots


def _run_sort(kernels: Dispatcher, results: Tensors, ids: Tensor, expert_map: Tensor | None, num_experts: int) -> None:
    kernels.sort_routes(ids, expert_map, 1, SortedRoutes(*results))


sort_routes = define(
    "sort_routes(Tensor ids, Tensor? expert_map, SymInt num_experts, str device) -> (Tensor, Tensor, Tensor)",
    _sort_outputs,
    _run_sort,
)


def _gather_output(x: Tensor, routes: Tensor, top_k: int) -> Tensor:
    return empty((routes.shape[0], x.shape[1]), x.dtype, x.device)


def _run_gather(kernels: Dispatcher, out: Tensor, x: Tensor, routes: Tensor, top_k: int) -> None:
    kernels.gather_rows(x, routes, top_k, out)


gather_rows = define(
    "gather_rows(Tensor x, Tensor routes, SymInt top_k, str device) -> Tensor", _gather_output, _run_gather
)


def gather_values(values: Tensor, places: Tensor, device: str) -> Tensor:
    """values.flatten()[places], and 0 for a place outside it."""
    result: Tensor = gather_rows(values.reshape(-1, 1), places.flatten(), 1, device).view(places.shape)
    return result


def _permute_outputs(x: Tensor, ids: Tensor, expert_map: object, num_experts: int) -> Tensors:
    rows = empty((ids.numel(), x.shape[1]), x.dtype, x.device)
    return rows, empty((num_experts,), torch.int32, x.device), empty(ids.shape, torch.int32, x.device)


def _run_permute(
    kernels: Dispatcher, results: Tensors, x: Tensor, ids: Tensor, expert_map: Tensor | None, num_experts: int
) -> None:
    rows, offsets, slots = results
    order = empty((ids.numel(),), torch.int32, x.device)
    kernels.fused_permute(x, ids, expert_map, SortedRoutes(order, offsets, slots), rows)


def _save_permute(ctx: Any, results: Tensors, *_: object) -> None:
    ctx.save_for_backward(results[2])


def _permute_backward(ctx: Any, grad: Tensor, *_: Tensor) -> dict[str, Tensor]:
    (slots,) = ctx.saved_tensors
    return {"x": combine(grad, slots, None, ctx.device)}


permute = define(
    "permute(Tensor x, Tensor ids, Tensor? expert_map, SymInt num_experts, str device) -> (Tensor, Tensor, Tensor)",
    _permute_outputs,
    _run_permute,
)
differentiate(permute, _save_permute, _permute_backward)


def _combine_output(rows: Tensor, slots: Tensor, weights: object) -> Tensor:
    return empty((slots.shape[0], rows.shape[1]), rows.dtype, rows.device)


def _run_combine(kernels: Dispatcher, out: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None) -> None:
    kernels.combine_rows(rows, slots, weights, out)


def _save_combine(ctx: Any, out: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None) -> None:
    ctx.num_rows = rows.shape[0]
    ctx.save_for_backward(rows if "weights" in ctx.wanted else None, slots, weights)


def _combine_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    rows, slots, weights = ctx.saved_tensors
    found = {}
    if "rows" in ctx.wanted:
        # Several routes may read one row, so each row sums a run of them. Slot -1 sorts past the last run.
        keys, routes = torch.where(slots < 0, ctx.num_rows, slots).flatten().sort(stable=True)
        row_ids = torch.arange(ctx.num_rows, dtype=keys.dtype, device=keys.device)
        ends = torch.searchsorted(keys, row_ids, right=True, out_int32=True)
        # Weighted by `combine`, since `sum_runs` would first round the weights to the rows' type.
        tokens = (routes // torch.sym_max(slots.shape[1], 1)).int()[:, None]
        route_weights = None if weights is None else weights.flatten()[routes][:, None]
        found["rows"] = sum_runs(combine(grad, tokens, route_weights, ctx.device), None, ends, ctx.device, wide=False)
    if "weights" in ctx.wanted:
        read = gather_rows(rows, slots.flatten(), 1, ctx.device).view(*slots.shape, rows.shape[1])
        found["weights"] = torch.where(slots >= 0, (read * widen(grad)[:, None]).sum(2), 0)
    return found


combine = define(
    "combine(Tensor rows, Tensor slots, Tensor? weights, str device) -> Tensor", _combine_output, _run_combine
)
differentiate(combine, _save_combine, _combine_backward)
