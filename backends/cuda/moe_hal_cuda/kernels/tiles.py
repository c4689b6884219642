"""The GEMM's kernel, and how it deals tiles out to programs. A tile is an entry of the schedule by a tile of columns.

Mostly a program takes one tile. In prefill each SM has one *persistent* program, whose loops over tiles and over the
depth become one pipeline, so the next tile's loads are in flight during an epilogue. In decoding, tiles may be too few
to keep the memory busy, so several programs *split* each one's depth. Each stores its part, and the last to arrive adds
all the parts from first to last. So no program waits, no launch is added, and the bits do not depend on which was last.
"""

import triton
import triton.language as tl

from moe_hal_cuda.kernels.epilogue import Results, finish_tile, zero_rows
from moe_hal_cuda.kernels.mainloops import Inputs, Tile, rows_of, sum_tile
from moe_hal_cuda.kernels.schedule import counter_of, read_entry, read_totals

# Programs sweep the columns for this many row tiles at a time, so that those running together share both operands
# through L2.
_BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["capacity", "column_tiles", "splits", "zero_tail"])
def gemm_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    inputs: Inputs,
    results: Results,
    entries: tl.tensor,
    capacity: tl.tensor,
    column_tiles: tl.tensor,
    parts: tl.tensor,
    splits: tl.tensor,
    zero_tail: tl.tensor,
    V: tl.constexpr,
) -> None:
    steps = tl.cdiv(inputs.depth, V.depth)
    if V.persistent:
        tl.assume(steps > 0)  # Or the compiler adds a second loop, for tiles with no steps.
        listed = read_totals(entries, capacity)[0]
        for index in tl.range(tl.program_id(0), listed * column_tiles, tl.num_programs(0), flatten=True):
            tile = _tile_at(entries, index, listed, column_tiles)
            total = sum_tile(x, weight, inputs, tile, 0, steps, V)
            finish_tile(total, results, tile, V)
    elif parts is None:
        tile = _tile_at(entries, tl.program_id(0), capacity, column_tiles)
        if tile.start < tile.end:
            total = sum_tile(x, weight, inputs, tile, 0, steps, V)
            finish_tile(total, results, tile, V)
    else:
        index, split, share = tl.program_id(0) // splits, tl.program_id(0) % splits, tl.cdiv(steps, splits)
        tile = _tile_at(entries, index, capacity, column_tiles)
        if tile.start < tile.end:
            total = sum_tile(x, weight, inputs, tile, split * share, tl.minimum((split + 1) * share, steps), V)
            real = rows_of(tile, V)[1][:, None]
            tl.store(_part_of(parts, tl.program_id(0), V), total, real)
            if _arrives_last(counter_of(entries, capacity, index), splits):
                total = _add_parts(parts, index * splits, splits, real, V)
                finish_tile(total, results, tile, V)
    if zero_tail != 0:
        _, tail, num_rows = read_totals(entries, capacity)
        zero_rows(results, tail, num_rows, V)


@triton.jit
def banded_tile(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    top = index // (column_tiles * _BAND) * _BAND
    height = tl.minimum(row_tiles - top, _BAND)
    in_band = index % (column_tiles * _BAND)
    return top + in_band % height, in_band // height


@triton.jit
def _tile_at(entries: tl.tensor, index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> Tile:
    row_tile, column_tile = banded_tile(index, row_tiles, column_tiles)
    expert, start, end = read_entry(entries, row_tile)
    return Tile(expert, start, end, column_tile)


@triton.jit
def _part_of(parts: tl.tensor, program: tl.tensor, V: tl.constexpr) -> tl.tensor:
    rows = program * V.rows + tl.arange(0, V.rows)
    return parts + rows[:, None] * V.columns + tl.arange(0, V.columns)[None, :]


@triton.jit
def _arrives_last(counter: tl.tensor, splits: tl.tensor) -> tl.tensor:
    # One thread counts for the program. The barrier puts every thread's stores before its release.
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == splits - 1
    tl.store(counter, 0, last)  # For the next GEMM on this schedule.
    return last


@triton.jit
def _add_parts(parts: tl.tensor, first: tl.tensor, splits: tl.tensor, real: tl.tensor, V: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = V.rows
    COLUMNS: tl.constexpr = V.columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in range(splits):
        # Other SMs wrote these, so they are read from L2.
        total += tl.load(_part_of(parts, first + split, V), real, 0.0, cache_modifier=".cg")
    return total
