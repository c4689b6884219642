"""Merges an adapter into a quantised weight, and takes it out again exactly."""

import warnings
from typing import NamedTuple

import torch

from moe_hal.layers.linear import DenseMatrix
from moe_hal.layers.weight_slots import WeightSlot, check_replaceable, replace_weights
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.lora import Lora
from moe_hal.weights.quantize import quantize


class Merge(NamedTuple):
    """What unmerging needs to know. Subtracting an adapter would not undo a rounding.

    Attributes:
        times_quantized: The slot's count when the adapter went in.
        before: A quantised weight as it was.
        checksum: Of the quantised sum, since a load writes over codes in place.
    """

    times_quantized: int
    before: QuantizedWeight | None = None
    checksum: tuple[int, ...] = ()


@torch.no_grad()
def merge(slot: WeightSlot, lora: Lora, earlier: Merge | None) -> Merge:
    """Rounds the sum to the weight's own format and groups. `earlier` is a merge that has not been undone."""
    check_replaceable(slot, slot.name)
    weight = slot.held.unwrap()
    kind = "dense layers" if isinstance(slot, DenseMatrix) else "experts"
    warnings.warn(
        f"merging an adapter into {kind} in {weight.format} rounds them again, which can lose most of a small update; "
        f"leave it unmerged, which is exact, or dequantize the {kind} first",
        stacklevel=1,
    )
    before = weight if earlier is None else earlier.before if _is_reversible(slot, earlier) else None
    values, operand = weight.dequantize(torch.float32), weight.operand()
    with torch.autocast(values.device.type, enabled=False):
        values.baddbmm_(lora.b.to(values), lora.a.to(values), alpha=lora.scale)
    merged = quantize(values, weight.format, group_size=operand.block_columns, zero_points="zeros" in weight.tensors())
    replace_weights({(slot,): merged})
    return Merge(slot.times_quantized, before, _checksum(merged))


def check_reversible(slot: WeightSlot, done: Merge) -> None:
    if not _is_reversible(slot, done):
        raise ValueError(
            f"{slot.name} was quantised, dequantised or loaded after an adapter was merged into it, so unmerging would "
            "not give back the weight that it had; load the base model again"
        )


def restore(slot: WeightSlot, done: Merge) -> None:
    assert done.before is not None
    check_replaceable(slot, slot.name)
    replace_weights({(slot,): done.before.to(slot.held.device)})


def _is_reversible(slot: WeightSlot, done: Merge) -> bool:
    if not slot.is_quantized:
        return not done.checksum and slot.times_quantized == done.times_quantized
    return done.before is not None and _checksum(slot.held.unwrap()) == done.checksum


def _checksum(weight: QuantizedWeight) -> tuple[int, ...]:
    """Unlike a tensor's identity or version, it survives a copy, a pickle and a move."""
    matrices = (matrix for tensor in weight.tensors().values() for matrix in tensor)
    return tuple(int(matrix.flatten().contiguous().view(torch.uint8).sum()) for matrix in matrices)
