"""Merges an adapter into a quantised weight, and takes it out again exactly."""

import warnings
from typing import NamedTuple

import torch

from moe_hal.layers.weight_slots import WeightSlot, check_replaceable, replace_weights
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.lora import Lora
from moe_hal.weights.quantize import quantize


class Merge(NamedTuple):
    """Subtracting an adapter would not undo the rounding, so the weight is kept as it was.

    Attributes:
        checksum: Of the merged weight, to tell whether the module still has it.
    """

    before: QuantizedWeight
    checksum: tuple[int, ...]


@torch.no_grad()
def merge(slot: WeightSlot, lora: Lora) -> Merge:
    """Rounds the sum to the weight's own format and groups."""
    check_replaceable(slot, slot.name)
    weight = slot.held.unwrap()
    warnings.warn(
        f"merging an adapter into experts in {weight.format} rounds them again, which can lose most of a small update; "
        "leave it unmerged, which is exact, or dequantize the experts first",
        stacklevel=1,
    )
    values, operand = weight.dequantize(torch.float32), weight.operand()
    with torch.autocast(values.device.type, enabled=False):
        values.baddbmm_(lora.b.to(values), lora.a.to(values), alpha=lora.scale)
    merged = quantize(values, weight.format, group_size=operand.block_columns, zero_points=operand.zeros is not None)
    replace_weights({(slot,): merged})
    return Merge(weight, _checksum(merged))


def unmerge(slot: WeightSlot, done: Merge | None) -> None:
    """`done` is None if the adapter went into floats."""
    if done is None or not can_unmerge(slot, done):
        raise ValueError(
            f"{slot.name} was quantised, dequantised or loaded after an adapter was merged into it, so unmerging would "
            "not give back the weight that it had; load the base model again"
        )
    check_replaceable(slot, slot.name)
    replace_weights({(slot,): done.before.to(slot.held.device)})


def can_unmerge(slot: WeightSlot, done: Merge | None) -> bool:
    return done is not None and slot.is_quantized and _checksum(slot.held.unwrap()) == done.checksum


def _checksum(weight: QuantizedWeight) -> tuple[int, ...]:
    """Unlike a tensor's identity or version, it survives a copy, a pickle and a move."""
    matrices = (matrix for tensor in weight.tensors().values() for matrix in tensor)
    return tuple(int(matrix.flatten().contiguous().view(torch.uint8).sum()) for matrix in matrices)
