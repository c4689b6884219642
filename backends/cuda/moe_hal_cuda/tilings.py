"""The rules that size a GEMM's tiles. They read shapes and the card, and measure nothing.

docs/cuda.md says which published kernel each rule follows. `alternatives` and `forced` let a benchmark question them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal_cuda.plans import forget_plans
from moe_hal_cuda.target import ALL_REGISTERS, Card, ceil_div, next_power_of_2

TILE_ROWS = (16, 32, 64, 128)
DECODE_ROWS, PREFILL_ROWS = TILE_ROWS[0], TILE_ROWS[-1]
# The rows of the left operand that a group of four warps takes in one `wgmma`.
WARP_GROUP_ROWS = 64
# The columns of a row that share a scale when it is rounded to FP8.
FP8_GROUP = 128
# A schedule has this many counters, and each tile whose depth is split takes one.
MOST_SPLIT_TILES = 1024
_FEWEST_EXPERTS = 16
_DECODE_PROGRAMS_AN_SM = 3
_FEWEST_STEPS_A_SPLIT = 4
_FEWEST_STAGES, _MOST_STAGES = 3, 4
# Triton widens a load only if it knows that the address, the strides and the mask's bound are multiples of this.
_ALIGNMENT = 16


class Load(NamedTuple):
    """The rows of a call. `likely_rows` is a guess at how many lie in a run, and only chooses the tiles."""

    num_rows: int
    likely_rows: int
    num_experts: int

    def most_tiles(self, rows: int) -> int:
        """Each run, and the rows past the last one, may end in a part of a tile."""
        runs = min(self.num_experts + 1, self.num_rows)
        return (self.num_rows + runs * (rows - 1)) // rows

    def likely_tiles(self, rows: int) -> int:
        return max(min(self.likely_rows, self.num_experts), ceil_div(self.likely_rows, rows))


class Gemm(NamedTuple):
    """What the choice of a tiling depends on.

    Attributes:
        width: The columns of the sums, before any activation.
        arithmetic: `"dense"`, `"decoded"` for quantised weights that become floats, or `"fp8"` for FP8 by FP8.
        wide: The rows have at most 16 bits, and every operand can be read 16 bytes at a time. If not, each element
            takes an address of its own or a scalar multiply, and only a small tile fits in registers.
        halves: Whether a tile takes half of its columns from gate, and half from up.
        bulky: Whether a tile needs room in registers for a second tile of results, or for many scales.
        boxed: Whether the weights lie so that TMA can read a tile as one box.
    """

    load: Load
    width: int
    depth: int
    arithmetic: str
    wide: bool
    halves: bool = False
    bulky: bool = False
    boxed: bool = True


class Tiling(NamedTuple):
    """A program sums [rows, columns] results, `depth` terms at a step, with the loads of `stages` steps in flight.

    Attributes:
        splits: How many programs share the depth of one tile.
        persistent: Whether each SM has one program, which takes tile after tile.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    persistent: bool = False

    def compiler_options(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        # Told its limit, ptxas schedules a tall tile so eagerly that it overshoots.
        return options | ALL_REGISTERS if self.rows < PREFILL_ROWS else options


class _Change(NamedTuple):
    """A departure from the rules. Where a GEMM cannot take it, the rule stands."""

    rows: int | None = None
    columns_times: float = 1
    more_stages: int = 0
    splits: int | None = None
    persistent: bool = True


_RULE = "rule"
_CHANGES = {
    _RULE: _Change(),
    **{f"rows={rows}": _Change(rows=rows) for rows in TILE_ROWS},
    **{f"splits={splits}": _Change(splits=splits) for splits in (1, 2, 4, 8)},
    "not persistent": _Change(persistent=False),
    "half the columns": _Change(columns_times=0.5),
    "twice the columns": _Change(columns_times=2),
    "a stage fewer": _Change(more_stages=-1),
    "a stage more": _Change(more_stages=1),
}
_change = _CHANGES[_RULE]
_asked: list[tuple[Card, Gemm]] | None = None


def tile_rows(load: Load) -> int:
    """The height of the tiles, which both GEMMs of the experts share."""
    return _rows(load, _change)


def choose(card: Card, gemm: Gemm) -> Tiling:
    if _asked is not None:
        _asked.append((card, gemm))
    return _tiling(card, gemm, _change)


def for_weight_grad(card: Card, wide: bool) -> Tiling:
    """Dense prefill's tile. Its depth is the length of a run, which only the device knows."""
    gemm = Gemm(Load(0, 0, 0), 0, 0, "dense", wide)
    tile = _tile(card, gemm, PREFILL_ROWS)
    return tile._replace(stages=min(tile.stages, _stages_that_fit(card, gemm, tile)))


def alternatives(call: Callable[[], object]) -> dict[str, tuple[Tiling, ...]]:
    """Runs `call` once. Gives its GEMMs' tilings under `"rule"`, and then under each name that would change them."""
    global _asked
    asked: list[tuple[Card, Gemm]] = []
    _asked = asked
    try:
        with forced(_RULE):
            call()
    finally:
        _asked = None
    names: dict[tuple[Tiling, ...], str] = {}
    for name, change in _CHANGES.items():
        names.setdefault(tuple(_tiling(card, gemm, change) for card, gemm in dict.fromkeys(asked)), name)
    return {name: tilings for tilings, name in names.items()}


@contextmanager
def forced(name: str) -> Iterator[None]:
    """Makes every GEMM take the alternative of that name. It is for benchmarks: no other thread may be in a call."""
    global _change
    if name not in _CHANGES:
        raise ValueError(f"no alternative tiling is named {name!r}; use one of {list(_CHANGES)}")
    previous, _change = _change, _CHANGES[name]
    forget_plans()
    try:
        yield
    finally:
        _change = previous
        forget_plans()


def _rows(load: Load, change: _Change) -> int:
    """A tile holds twice the average run, so that few experts' weights are read twice.

    A few experts count as more, since a few tall tiles, as a shared expert would have, leave most of the card idle.
    """
    rows = next_power_of_2(ceil_div(2 * load.likely_rows, max(load.num_experts, _FEWEST_EXPERTS)))
    return change.rows or min(max(rows, DECODE_ROWS), PREFILL_ROWS)


def _tiling(card: Card, gemm: Gemm, change: _Change) -> Tiling:
    tile = _tile(card, gemm, _rows(gemm.load, change))
    resized = tile._replace(columns=int(tile.columns * change.columns_times))
    if _is_sound(card, gemm, resized):
        tile = resized
    # Across tiles, Triton pipelines the weights' loads only if TMA makes them.
    by_tma = gemm.wide and gemm.boxed and card.multiplies_from_shared
    persistent = change.persistent and by_tma and tile.rows == PREFILL_ROWS
    tile = tile._replace(splits=_splits(card, gemm, tile, change), persistent=persistent)
    fitting = _stages_that_fit(card, gemm, tile)
    return tile._replace(stages=min(max(min(tile.stages, fitting) + change.more_stages, 2), fitting))


def _tile(card: Card, gemm: Gemm, rows: int) -> Tiling:
    warps = 8 if rows == PREFILL_ROWS else 4
    if not gemm.wide:
        columns = 64 if gemm.arithmetic == "dense" or rows == DECODE_ROWS else 32
        return Tiling(rows, columns, 32 if rows == DECODE_ROWS else 16, warps, _FEWEST_STAGES)
    return Tiling(rows, _columns(card, gemm, rows), _depth(gemm, rows), warps, _MOST_STAGES)


def _columns(card: Card, gemm: Gemm, rows: int) -> int:
    halves = 2 if gemm.halves else 1
    if rows < PREFILL_ROWS and weights_go_left(gemm.arithmetic, rows):
        return WARP_GROUP_ROWS * halves
    # With `mma.sync` the operands pass through registers too.
    roomy = card.multiplies_from_shared and not gemm.bulky
    if gemm.arithmetic == "fp8":
        return 128 if roomy else 64  # Each sum is held twice, as a step's and as the total.
    if rows < PREFILL_ROWS:
        return 64 if rows == DECODE_ROWS else 128
    if gemm.arithmetic == "decoded":
        return 128 * halves if roomy else 128
    return (256 if card.multiplies_from_shared else 128) // (2 if gemm.bulky else 1)


def _depth(gemm: Gemm, rows: int) -> int:
    """A cache line of each row, or two in decoding if registers allow."""
    if gemm.arithmetic == "fp8":
        return FP8_GROUP
    return 128 if rows == DECODE_ROWS and not (gemm.arithmetic == "decoded" and gemm.bulky) else 64


def weights_go_left(arithmetic: str, rows: int) -> bool:
    """Only the left operand may come from registers, as decoded weights do. And FP8 gains only through `wgmma`."""
    return arithmetic == "decoded" or (arithmetic == "fp8" and rows < WARP_GROUP_ROWS)


def _is_sound(card: Card, gemm: Gemm, tile: Tiling) -> bool:
    """Whether a resized tile fills the matrix instruction, and fits registers and shared memory."""
    fewest = WARP_GROUP_ROWS if weights_go_left(gemm.arithmetic, tile.rows) else 32
    copies = 2 if gemm.arithmetic == "fp8" else 1
    floats_a_thread = tile.rows * tile.columns * copies // (32 * tile.warps)
    return gemm.wide and tile.columns >= fewest and floats_a_thread <= 128 and _stages_that_fit(card, gemm, tile) >= 2


def _splits(card: Card, gemm: Gemm, tile: Tiling, change: _Change) -> int:
    """As many as keep all programs on the card at once, with enough steps each to fill a pipeline."""
    column_tiles, steps = ceil_div(gemm.width, tile.columns), ceil_div(gemm.depth, tile.depth)
    if tile.rows != DECODE_ROWS or gemm.load.most_tiles(tile.rows) * column_tiles > MOST_SPLIT_TILES:
        return 1
    room = card.multiprocessors * _DECODE_PROGRAMS_AN_SM // (gemm.load.likely_tiles(tile.rows) * column_tiles)
    wanted = change.splits or max(min(room, steps // _FEWEST_STEPS_A_SPLIT), 1)
    return ceil_div(steps, ceil_div(steps, wanted))  # None is left without a step.


def _stages_that_fit(card: Card, gemm: Gemm, tile: Tiling) -> int:
    row_bytes = 1 if gemm.arithmetic == "fp8" and tile.rows != DECODE_ROWS else 2
    weight_bytes = 2 if gemm.arithmetic == "dense" else 1
    stage = tile.depth * (row_bytes * tile.rows + weight_bytes * tile.columns)
    # A persistent program's results pass through shared memory while the next tile's loads are in it.
    return (card.shared_bytes - (33 * 1024 if tile.persistent else 0)) // stage


def is_aligned(tensor: Tensor, axis: int = -1) -> bool:
    """Whether `tensor` can be read 16 bytes at a time along `axis`."""
    strides = list(tensor.stride())
    if strides.pop(axis) != 1:
        return False
    return not any(number % _ALIGNMENT for number in (tensor.data_ptr(), tensor.shape[axis], *strides))


def dot_precision(dtype: torch.dtype) -> str:
    """fp32 goes through TF32 only if torch's own matmul may. Triton's default is that it always does."""
    return "tf32" if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
