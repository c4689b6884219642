"""The list of a GEMM's row tiles, made on the device. Shapes alone bound its length, so the host never waits.

An entry is a tile's expert, its first row, and the end of its expert's run. Any entries left over are empty. After
the entries come three totals, and then the counters for tiles whose depth is split, which start at zero.

Offsets are checked here and not in the GEMMs: an assertion is a function call, and ptxas serialises `wgmma` in a
kernel that has one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_hal_cuda.target import WITH_ASSERTIONS, Target, ceil_div
from moe_hal_cuda.tilings import MOST_SPLIT_TILES, Load, tile_rows

_FIELDS = tl.constexpr(3)
_COUNTERS = tl.constexpr(MOST_SPLIT_TILES)
_BLOCK = tl.constexpr(256)
_TILES_PER_PROGRAM = 8
_MOST_PROGRAMS = 128


class Schedule(NamedTuple):
    """`capacity` entries, for tiles of `rows` rows."""

    entries: Tensor
    capacity: int
    rows: int
    load: Load


def empty_schedule(target: Target, load: Load) -> Schedule:
    rows = tile_rows(load)
    capacity = load.most_tiles(rows)
    entries = target.empty(((capacity + 1) * _FIELDS.value + MOST_SPLIT_TILES,), torch.int32)
    return Schedule(entries, capacity, rows, load)


def schedule_runs(target: Target, offsets: Tensor, num_rows: int) -> Schedule:
    num_experts = offsets.shape[0]
    schedule = empty_schedule(target, Load(num_rows, num_rows, num_experts))
    grid = (min(ceil_div(num_rows, schedule.rows * _TILES_PER_PROGRAM), _MOST_PROGRAMS),)
    target.launch(schedule_kernel, grid, offsets, num_experts, num_rows, *schedule[:3], **WITH_ASSERTIONS)
    return schedule


def check_offsets(target: Target, offsets: Tensor, num_rows: int) -> None:
    num_runs = offsets.shape[0]
    grid = (ceil_div(num_runs, _BLOCK.value),)
    target.launch(check_offsets_kernel, grid, offsets, num_runs, num_rows, **WITH_ASSERTIONS)


@triton.jit(do_not_specialize=["offsets", "num_experts", "num_rows", "capacity", "tile_rows"])
def schedule_kernel(
    offsets: tl.tensor,
    num_experts: tl.tensor,
    num_rows: tl.tensor,
    entries: tl.tensor,
    capacity: tl.tensor,
    tile_rows: tl.tensor,
) -> None:
    listed = 0
    for first in range(0, num_experts, _BLOCK):
        experts = first + tl.arange(0, _BLOCK)
        starts, ends = _checked_runs(offsets, experts, num_experts, num_rows)
        listed = list_runs(entries, capacity, tile_rows, listed, experts, starts, ends)
    list_tail(entries, capacity, listed, tl.load(offsets + num_experts - 1), num_rows)


@triton.jit(do_not_specialize=["offsets", "num_runs", "num_rows"])
def check_offsets_kernel(offsets: tl.tensor, num_runs: tl.tensor, num_rows: tl.tensor) -> None:
    _checked_runs(offsets, tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), num_runs, num_rows)


@triton.jit
def _checked_runs(offsets: tl.tensor, runs: tl.tensor, num_runs: tl.tensor, num_rows: tl.tensor) -> tl.tuple:
    starts = tl.load(offsets + runs - 1, (runs > 0) & (runs < num_runs), 0)
    ends = tl.load(offsets + runs, runs < num_runs, 0)
    sound = (starts >= 0) & (starts <= ends) & (ends <= num_rows)
    tl.device_assert(sound, "offsets: they are cumulative ends, so they must never fall, nor pass the number of rows")
    return tl.where(sound, starts, 0), tl.where(sound, ends, 0)


@triton.jit
def list_runs(
    entries: tl.tensor,
    capacity: tl.tensor,
    tile_rows: tl.tensor,
    listed: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
) -> tl.tensor:
    """Lists these experts' tiles after the first `listed`, and gives the new count. All programs share the work."""
    counts = tl.cdiv(ends - starts, tile_rows)
    firsts = listed + tl.cumsum(counts, 0) - counts
    for index in range(tl.program_id(0), tl.max(counts, 0), tl.num_programs(0)):
        tiles = firsts + index
        inside = (index < counts) & (tiles >= 0) & (tiles < capacity)
        _write(entries, tiles, inside, experts, starts + index * tile_rows, ends)
    return listed + tl.sum(counts, 0)


@triton.jit
def list_tail(entries: tl.tensor, capacity: tl.tensor, listed: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """Ends the list. The rows from `start` to `end` lie past the last run."""
    for first in range(listed + tl.program_id(0) * _BLOCK, capacity, tl.num_programs(0) * _BLOCK):
        tiles = first + tl.arange(0, _BLOCK)
        _write(entries, tiles, (tiles >= 0) & (tiles < capacity), 0, 0, 0)
    if tl.program_id(0) == 0:
        _write(entries, capacity, True, tl.minimum(listed, capacity), tl.maximum(start, 0), end)
        tl.store(counter_of(entries, capacity, tl.arange(0, _COUNTERS)), 0)


@triton.jit
def _write(
    entries: tl.tensor, tiles: tl.tensor, inside: tl.tensor, experts: tl.tensor, starts: tl.tensor, ends: tl.tensor
) -> None:
    entry = entries + tiles.to(tl.int64) * _FIELDS
    tl.store(entry, experts, inside)
    tl.store(entry + 1, starts, inside)
    tl.store(entry + 2, ends, inside)


@triton.jit
def read_entry(entries: tl.tensor, tile: tl.tensor) -> tl.tuple:
    entry = entries + tile.to(tl.int64) * _FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def read_totals(entries: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """How many entries are in use, the first row past the last run, and the number of rows."""
    return read_entry(entries, capacity)


@triton.jit
def counter_of(entries: tl.tensor, capacity: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return entries + (capacity.to(tl.int64) + 1) * _FIELDS + tile
