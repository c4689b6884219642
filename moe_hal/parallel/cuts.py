"""Which part of the experts' weights each rank holds. Nothing here communicates."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.options import Activation
from moe_hal.weights.formats import QuantizedWeight


class Cut(NamedTuple):
    """Dimension `dim` is made of `runs` equal runs, such as gate and up. Rank r holds the next `sizes[r]` of each."""

    dim: int
    sizes: tuple[int, ...]
    runs: int = 1

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """A contiguous copy, which does not keep the whole alive."""
        runs: Tensor = whole.unflatten(self.dim, (self.runs, sum(self.sizes)))
        mine = runs.narrow(self.dim + 1, sum(self.sizes[:rank]), self.sizes[rank])
        return mine.clone(memory_format=torch.contiguous_format).flatten(self.dim, self.dim + 1)

    def join(self, parts: list[Tensor]) -> Tensor:
        runs = [part.unflatten(self.dim, (self.runs, size)) for part, size in zip(parts, self.sizes, strict=True)]
        return torch.cat(runs, self.dim + 1).flatten(self.dim, self.dim + 1)

    def resized(self, shape: tuple[int, ...], rank: int | None) -> tuple[int, ...]:
        """`shape` with the length of a rank's part, or for None, of the whole."""
        length = self.runs * (sum(self.sizes) if rank is None else self.sizes[rank])
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])


class WeightCut(NamedTuple):
    """The cuts of a weight's values or codes, and of its scales and zero points. Scales with none go to every rank."""

    data: Cut
    scale: Cut | None

    def part(self, whole: AnyWeight, rank: int) -> AnyWeight:
        if isinstance(whole, Tensor):
            return self.data.part(whole.detach(), rank)
        parts = {}
        for name, tensor in whole.tensors().items():
            cut = self.of(name)
            parts[name] = tensor.clone() if cut is None else cut.part(tensor, rank)
        return dataclasses.replace(whole, **parts)

    def of(self, field: str) -> Cut | None:
        if field == "factor":  # It belongs to a whole matrix, or to gate or up.
            return self.data if self.data.dim == 0 else None
        return self.scale if field in ("scale", "zeros") else self.data


class LayerCut(NamedTuple):
    """The cuts of a layer's two weights, and of the rows of `w13` counted singly, as `b13` has them."""

    w13: WeightCut
    w2: WeightCut
    b13: Cut


def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """As `torch.chunk` and DTensor divide: the last ranks may get less, or nothing."""
    size = -(-length // ranks)
    return tuple(max(0, min(size, length - rank * size)) for rank in range(ranks))


def even_sizes(length: int, ranks: int, step: int = 1) -> tuple[int, ...]:
    """As even as whole steps allow. Only the last may end in a short one."""
    steps = -(-length // step)
    ends = [min(-(-steps * rank // ranks) * step, length) for rank in range(ranks + 1)]
    return tuple(ends[rank + 1] - ends[rank] for rank in range(ranks))


def expert_map(sizes: tuple[int, ...], rank: int, device: torch.device) -> Tensor:
    """The `expert_map` of a rank that holds the next `sizes[rank]` experts."""
    local = torch.arange(sum(sizes), dtype=torch.int32, device=device) - sum(sizes[:rank])
    return torch.where((local >= 0) & (local < sizes[rank]), local, -1)


def cut_experts(sizes: tuple[int, ...]) -> LayerCut:
    cut = Cut(0, sizes)
    return LayerCut(WeightCut(cut, cut), WeightCut(cut, cut), cut)


def cut_width(w13: AnyWeight, w2: AnyWeight, activation: Activation, ranks: int) -> LayerCut:
    """Cuts between the hidden units, and never through a block of scales. `w13` is as `sliceable` gives it."""
    width, runs = w2.shape[2], _runs(activation)
    rows_per_unit = activation.projections // runs
    block_rows, block_columns, packing = 0 if isinstance(w13, Tensor) else w13.rows_with_one_scale(runs), 0, 1
    if isinstance(w2, QuantizedWeight):
        operand = w2.operand()
        packing = w2.packing
        block_columns = operand.block_columns if operand.block_columns < width else 0
    step = math.lcm(max(block_rows, 1) // math.gcd(max(block_rows, 1), rows_per_unit), block_columns or packing)
    dense = isinstance(w13, Tensor) or isinstance(w2, Tensor)
    sizes = chunk_sizes(width, ranks) if dense else even_sizes(width, ranks, step)
    if not all(sizes) or any(size % step for size in sizes[:-1]):
        reason = f", in whole blocks of {step} that share a scale" if step > 1 else ""
        raise ValueError(
            f"experts of width {width} cannot be cut for {ranks} ranks{reason}; use fewer ranks, or split whole experts"
        )

    def cut(dim: int, scale: int, block: int, runs: int = 1) -> Cut:
        return Cut(dim, tuple(-(-size * scale // block) for size in sizes), runs)

    rows = cut(1, rows_per_unit, 1, runs)
    return LayerCut(
        WeightCut(rows, cut(1, rows_per_unit, block_rows, runs) if block_rows else None),
        WeightCut(cut(2, 1, packing), cut(2, 1, block_columns) if block_columns else None),
        rows,
    )


def sliceable(w13: AnyWeight, activation: Activation) -> AnyWeight:
    """The same values, with a scale for each row if the blocks of scales do not start where gate and up do."""
    return w13 if isinstance(w13, Tensor) else w13.for_cutting(_runs(activation))


def _runs(activation: Activation) -> int:
    return 1 if activation.interleaved else activation.projections
