"""The basic kernels. `moe_hal.backend.contract` states the terms that they all share."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.reference.formulas import sum_dtype, widen
from moe_hal.reference.ranges import check_offsets, check_slots, local_ids
from moe_hal.reference.rounding import round_rows
from moe_hal.weights.operand import FORMAT_TYPES, Weight


class SortedRoutes(NamedTuple):
    """The outputs of `sort_routes`, all int32. The last two are None unless `align` is the caller.

    Attributes:
        order: The kept routes by rising local expert, in rising order within each. Each expert's run is padded to
            whole blocks with the value N, and so is the rest of the tensor.
        offsets: [E], where each expert's padded run ends.
        slots: [T, K], each route's place in `order`, or -1.
        block_experts: The expert of each block of `order`, or -1 past the last run.
        length: [1], the last offset.
    """

    order: Tensor
    offsets: Tensor
    slots: Tensor
    block_experts: Tensor | None = None
    length: Tensor | None = None


def select_topk(values: Tensor, out: Tensor) -> None:
    """Writes the places of each row's K highest fp32 `values` into `out` [T, K], in falling order.

    NaN ranks highest, and the lower place wins a tie. `torch.topk` promises neither; a stable sort does.
    """
    out.copy_(values.sort(dim=1, descending=True, stable=True).indices[:, : out.shape[1]])


def sort_routes(ids: Tensor, expert_map: Tensor | None, block_size: int, out: SortedRoutes) -> None:
    """Sorts the routes by local expert, stably. `SortedRoutes` describes the result; E is the length of its offsets."""
    num_experts, num_routes, capacity = len(out.offsets), ids.numel(), len(out.order)
    local = local_ids(ids, expert_map, num_experts).flatten().long()
    # Dropped routes count as expert E, so that they sort last.
    experts, routes = torch.where(local < 0, num_experts, local).sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device))
    padded_counts = (starts.diff() + block_size - 1) // block_size * block_size
    padded_starts = torch.cat((starts.new_zeros(1), padded_counts.cumsum(0)))
    rank = torch.arange(num_routes, device=ids.device) - starts[experts]
    places = torch.where(experts < num_experts, padded_starts[experts] + rank, -1)

    # Place -1 indexes a spare entry at the end.
    order = routes.new_full((capacity + 1,), num_routes).index_put_((places,), routes)
    out.order.copy_(order[:capacity])
    out.offsets.copy_(padded_starts[1:])
    out.slots.view(-1)[routes] = places.int()
    if out.block_experts is not None:
        block_starts = torch.arange(0, capacity, block_size, device=ids.device)
        owners = torch.searchsorted(padded_starts[1:], block_starts, right=True)
        out.block_experts.copy_(torch.where(owners < num_experts, owners, -1))
    if out.length is not None:
        out.length.copy_(padded_starts[-1:])


def gather_rows(x: Tensor, routes: Tensor, top_k: int, out: Tensor) -> None:
    """out[r] = x[routes[r] // top_k], or zeros where routes[r] is outside [0, len(x) · top_k)."""
    if x.numel() == 0 or top_k == 0:
        out.zero_()
        return
    kept = (routes >= 0) & (routes < len(x) * top_k)
    torch.index_select(x, 0, torch.where(kept, routes // top_k, 0), out=out)
    out.masked_fill_(~kept[:, None], 0)


def combine_rows(rows: Tensor, slots: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """out[t] = Σ_k weights[t, k] · rows[slots[t, k]], rounded once. Slot -1 adds nothing, whatever its weight."""
    check_slots(slots, len(rows))
    total = torch.zeros_like(out, dtype=sum_dtype(out.dtype))
    for k in range(slots.shape[1] if len(rows) else 0):
        term = widen(rows[slots[:, k]])
        if weights is not None:
            term = term * weights[:, k, None]
        total += torch.where(slots[:, k, None] >= 0, term, 0)
    out.copy_(total)


def grouped_gemm(
    rows: Tensor, weight: Weight, offsets: Tensor, bias: Tensor | None, untransposed: bool, out: Tensor
) -> None:
    """Multiplies each expert's run of `rows` by its weight, and adds its `bias`. Rows after the last run give zeros.

    The product is rows · Wᵀ, or rows · W if `untransposed`, as backward needs. A dense weight has the type of `rows`.
    `out` has that type too, or fp32. If `weight.quantize_activations`, a kernel may first round `rows` as this one
    does, or more finely.
    """
    out.zero_()
    for expert, run in _runs(offsets, rows):
        matrix, inputs = weight.expert(expert, sum_dtype(rows.dtype)), widen(rows[run])
        if weight.quantize_activations and inputs.numel():
            inputs = round_rows(inputs, FORMAT_TYPES[weight.format].activation_codes)
        product = inputs @ (matrix if untransposed else matrix.T)
        out[run] = product if bias is None else product + bias[expert]


def grouped_weight_grad(grad: Tensor, rows: Tensor, offsets: Tensor, out: Tensor) -> None:
    """out[e] = gradᵀ · rows over expert e's run, and exactly zero for an empty run.

    `grad` [N, out] and `rows` [N, in] have one type. `out` [E, out, in] has that type too, or fp32.
    """
    out.zero_()
    for expert, run in _runs(offsets, rows):
        out[expert] = widen(grad[run]).T @ widen(rows[run])


def aux_loss(probs: Tensor, counts: Tensor, factor: float, out: Tensor) -> None:
    """Writes the fp32 scalar factor · Σ_e (Σ_t probs[t, e]) · counts[e].

    `counts` are contiguous, in int16, int32, int64 or a float type.
    """
    out.copy_((widen(probs).sum(0) * counts.to(out.dtype)).sum() * factor)


def _runs(offsets: Tensor, rows: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with their range. This reads the offsets on the host, as native kernels must not."""
    check_offsets(offsets, len(rows))
    start = 0
    for expert, end in enumerate(offsets.tolist() if len(rows) and len(offsets) else []):
        if end > start:
            yield expert, slice(start, end)
        start = end
