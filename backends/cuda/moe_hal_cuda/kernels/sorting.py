"""A stable counting sort of the routes, in which no program waits for another.

A program places 128 routes. A route's place is its expert's start, plus that expert's routes in earlier blocks, plus
its rank in its own block. For a few routes each program counts them all by itself, so the whole sort is one launch.
For many, a first launch counts up to 64 spans, and a program adds up those counts. Experts are taken 256 at a time,
so their number is no part of the compiled code.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_hal.backend import SortedRoutes
from moe_hal_cuda.kernels.rows import gather_rows
from moe_hal_cuda.kernels.schedule import Schedule, list_runs, list_tail
from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import ALL_REGISTERS, MOST_ROWS, WITH_ASSERTIONS, Target, ceil_div

ONE_LAUNCH_ROUTES = 4096
_MOST_SPANS = 64
_MOST_COPIERS = 128
_BLOCK = tl.constexpr(128)
_BINS = tl.constexpr(256)
_COUNTED_AT_ONCE = tl.constexpr(1024)
_SPANS_AT_ONCE = tl.constexpr(8)
_PADDED_AT_ONCE = tl.constexpr(8)
_COPIED_COLUMNS = tl.constexpr(32)


def empty_routes(target: Target, ids: Tensor, num_experts: int) -> SortedRoutes:
    """Scratch for a sort with no padding."""
    order, offsets, slots = (target.empty(shape, torch.int32) for shape in ((ids.numel(),), (num_experts,), ids.shape))
    return SortedRoutes(order, offsets, slots)


def sort_routes(
    target: Target,
    ids: Tensor,
    expert_map: Tensor | None,
    block_size: int,
    out: SortedRoutes,
    schedule: Schedule | None = None,
    copy: tuple[Tensor, Tensor] | None = None,
) -> object:
    """The same launch also fills `schedule`, and copies rows from the first tensor of `copy` to the second."""
    if out.order.shape[0] > MOST_ROWS:
        return NotImplemented
    num_routes, num_experts = ids.numel(), out.offsets.shape[0]
    routes = ids, expert_map, num_routes, num_experts if expert_map is None else expert_map.shape[0], num_experts
    span, span_counts = num_routes, out.offsets  # With one span, no counts are read.
    if num_routes > ONE_LAUNCH_ROUTES:
        span = ceil_div(num_routes, _MOST_SPANS * _COUNTED_AT_ONCE.value) * _COUNTED_AT_ONCE.value
        span_counts = target.empty((ceil_div(num_routes, span), num_experts), torch.int32)
        target.launch(count_kernel, (span_counts.shape[0],), *routes, span_counts, span)

    x, rows = (None, None) if copy is None else map(strided, copy)
    width = 0 if copy is None else copy[0].shape[1]
    copiers = min(max(ceil_div(width, _COPIED_COLUMNS.value), 1), _MOST_COPIERS)
    target.launch(
        sort_kernel,
        (ceil_div(num_routes, _BLOCK.value), copiers),
        *(*routes, span_counts, span),
        *(*out, out.order.shape[0], block_size),
        *(schedule or (None, 0, 0))[:3],
        *(x, rows, width, ids.shape[1]),
        num_stages=1,
        **ALL_REGISTERS,
        **WITH_ASSERTIONS,
    )
    return None


def fused_permute(
    target: Target, x: Tensor, ids: Tensor, expert_map: Tensor | None, routes: SortedRoutes, rows: Tensor
) -> object:
    if ids.numel() > MOST_ROWS:
        return NotImplemented
    if ids.numel() <= ONE_LAUNCH_ROUTES:
        # The programs that share out a block's columns each repeat its sort, which is cheap while routes are few.
        sort_routes(target, ids, expert_map, 1, routes, copy=(x, rows))
    else:
        sort_routes(target, ids, expert_map, 1, routes)
        gather_rows(target, x, routes.order, ids.shape[1], rows)
    return None


_UNSPECIALIZED = ["ids", "expert_map", "num_routes", "num_ids", "num_experts", "span"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def count_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_routes: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    span_counts: tl.tensor,
    span: tl.tensor,
) -> None:
    start = tl.program_id(0) * span
    end = start + tl.minimum(span, num_routes - start)
    for first in range(0, num_experts, _BINS):
        experts = first + tl.arange(0, _BINS)
        counts = _count(ids, expert_map, num_ids, num_experts, start, end, first)
        tl.store(span_counts + tl.program_id(0).to(tl.int64) * num_experts + experts, counts, experts < num_experts)


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "capacity", "block_size", "num_entries", "tile_rows", "top_k"])
def sort_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_routes: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    span_counts: tl.tensor,
    span: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    block_experts: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    block_size: tl.tensor,
    entries: tl.tensor,
    num_entries: tl.tensor,
    tile_rows: tl.tensor,
    x: Strided,
    rows: Strided,
    width: tl.tensor,
    top_k: tl.tensor,
) -> None:
    start = tl.program_id(0) * _BLOCK
    routes = start + tl.arange(0, _BLOCK)
    keys = _local_ids(ids, expert_map, num_ids, num_experts, routes, num_routes, True)
    places = tl.sum(((keys[:, None] == keys[None, :]) & (routes[:, None] < routes[None, :])).to(tl.int32), 0)
    writes = tl.program_id(1) == 0
    leads = writes & (start == 0)

    used, listed = 0, 0
    for first in range(0, num_experts, _BINS):
        experts = first + tl.arange(0, _BINS)
        earlier = _count(ids, expert_map, num_ids, num_experts, start // span * span, start, first)
        if span == num_routes:
            counts = earlier + _count(ids, expert_map, num_ids, num_experts, start, num_routes, first)
        else:
            counts, in_earlier_spans = _add_spans(
                span_counts, tl.cdiv(num_routes, span), start // span, experts, num_experts
            )
            earlier += in_earlier_spans
        padded = tl.cdiv(counts, block_size) * block_size
        ends = used + tl.cumsum(padded, 0)
        starts = ends - padded
        used += tl.sum(padded, 0)

        binned = (keys >= first) & (keys < first + _BINS)
        places += tl.where(binned, tl.gather(starts + earlier, tl.where(binned, keys - first, 0), 0), 0)
        tl.store(offsets + experts, ends, leads & (experts < num_experts))
        _pad_runs(order, starts + counts, ends, block_size, num_routes)
        if entries is not None:
            listed = list_runs(entries, num_entries, tile_rows, listed, experts, starts, ends)

    kept = keys >= 0
    tl.store(order + places, routes, writes & kept)
    tl.store(slots + routes, tl.where(kept, places, -1), writes & (routes < num_routes))
    if block_experts is not None:
        tl.store(block_experts + places // block_size, keys, kept & (places % block_size == 0))
    if length is not None:
        tl.store(length, used, leads)
    if writes:
        _pad_tail(order, block_experts, used, capacity, block_size, num_routes)
    if entries is not None:
        list_tail(entries, num_entries, listed, used, num_routes)
    if rows is not None:
        _copy_rows(x, rows, width, routes // top_k, places, kept)
        _zero_rows(rows, width, used + routes, routes < num_routes - used)


@triton.jit
def _local_ids(
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    routes: tl.tensor,
    end: tl.tensor,
    CHECK: tl.constexpr,
) -> tl.tensor:
    """Each route's local expert, or -1. A bad id gives -1 too, so only the program that places it needs to CHECK."""
    named = tl.load(ids + routes, routes < end, -1)
    known = (named >= 0) & (named < num_ids)
    if CHECK:
        tl.device_assert(known | (named == -1), "ids: an id must be below the number of experts, or -1 for no expert")
    local = tl.where(known, named, -1).to(tl.int32)
    if expert_map is not None:
        local = tl.load(expert_map + local, known, -1)
        here = (local >= 0) & (local < num_experts)
        if CHECK:
            tl.device_assert(
                here | (local == -1), "expert_map: a local id must be below the number of local experts, or -1"
            )
        local = tl.where(here, local, -1)
    return local


@triton.jit
def _count(
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    first_expert: tl.tensor,
) -> tl.tensor:
    """How many of the routes in [start, end) go to each of the experts from `first_expert` on."""
    counts = tl.zeros((_BINS,), tl.int32)
    for first in range(start, end, _COUNTED_AT_ONCE):
        routes = first + tl.arange(0, _COUNTED_AT_ONCE)
        bins = _local_ids(ids, expert_map, num_ids, num_experts, routes, end, False) - first_expert
        binned = (bins >= 0) & (bins < _BINS)
        counts += tl.histogram(tl.where(binned, bins, 0), _BINS, binned)
    return counts


@triton.jit
def _add_spans(
    span_counts: tl.tensor, num_spans: tl.tensor, own_span: tl.tensor, experts: tl.tensor, num_experts: tl.tensor
) -> tl.tuple:
    """The experts' counts in all spans, and in those before `own_span`."""
    in_all = tl.zeros((_SPANS_AT_ONCE, _BINS), tl.int32)
    in_earlier = tl.zeros((_SPANS_AT_ONCE, _BINS), tl.int32)
    for first in range(0, num_spans, _SPANS_AT_ONCE):
        spans = first + tl.arange(0, _SPANS_AT_ONCE)[:, None]
        inside = (spans < num_spans) & (experts < num_experts)[None, :]
        counts = tl.load(span_counts + spans.to(tl.int64) * num_experts + experts[None, :], inside, 0)
        in_all += counts
        in_earlier += tl.where(spans < own_span, counts, 0)
    return tl.sum(in_all, 0), tl.sum(in_earlier, 0)


@triton.jit
def _pad_runs(order: tl.tensor, starts: tl.tensor, ends: tl.tensor, block_size: tl.tensor, filler: tl.tensor) -> None:
    for first in range(tl.program_id(0) * _PADDED_AT_ONCE, block_size - 1, tl.num_programs(0) * _PADDED_AT_ONCE):
        steps = first + tl.arange(0, _PADDED_AT_ONCE)[None, :]
        tl.store(order + starts[:, None] + steps, filler, steps < (ends - starts)[:, None])


@triton.jit
def _pad_tail(
    order: tl.tensor,
    block_experts: tl.tensor,
    used: tl.tensor,
    capacity: tl.tensor,
    block_size: tl.tensor,
    filler: tl.tensor,
) -> None:
    for first in range(tl.program_id(0) * _BLOCK, capacity - used, tl.num_programs(0) * _BLOCK):
        steps = first + tl.arange(0, _BLOCK)
        inside = steps < capacity - used
        tl.store(order + used + steps, filler, inside)
        if block_experts is not None:
            tl.store(block_experts + (used + steps) // block_size, -1, inside & (steps % block_size == 0))


@triton.jit
def _copy_rows(
    x: Strided, rows: Strided, width: tl.tensor, tokens: tl.tensor, places: tl.tensor, kept: tl.tensor
) -> None:
    for first in range(tl.program_id(1) * _COPIED_COLUMNS, width, tl.num_programs(1) * _COPIED_COLUMNS):
        columns = first + tl.arange(0, _COPIED_COLUMNS)
        inside = kept[:, None] & (columns < width)[None, :]
        tl.store(addresses(rows, places, columns), tl.load(addresses(x, tokens, columns), inside), inside)


@triton.jit
def _zero_rows(rows: Strided, width: tl.tensor, places: tl.tensor, wanted: tl.tensor) -> None:
    for first in range(tl.program_id(1) * _COPIED_COLUMNS, width, tl.num_programs(1) * _COPIED_COLUMNS):
        columns = first + tl.arange(0, _COPIED_COLUMNS)
        tl.store(addresses(rows, places, columns), 0.0, wanted[:, None] & (columns < width)[None, :])
