"""Writes and reads the entries that a quantised weight has in a `state_dict`.

That form is a promise: every later release reads what this one writes. A change to it takes a new version number, and
keeps the reader of each earlier one. docs/quantization.md describes it.

torch.distributed.checkpoint loads only the keys and shapes that the receiving layer has. So a format keeps its keys in
every version, and `layout` its five numbers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.casts import float8_as_bytes
from moe_hal.weights.formats import FORMAT_TYPES, QuantizedWeight

VERSION = 2
# The layout's last number has a byte for `parts`, and then one for the type of each of these.
DESCRIBED_TENSORS = ("scale", "zeros", "factor")

Layout = tuple[int, ...]

_LAYOUT_LENGTH = 5
_BYTE = 256
# A type's place here is its stored number, which can never change.
_TYPES = (None, torch.uint8, torch.float16, torch.bfloat16, torch.float32)


def tensors_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Every entry but the layout, sharing the weight's memory."""
    fields = weight.tensors()
    described = {part: float8_as_bytes(fields[part].detach()) for part in DESCRIBED_TENSORS if part in fields}
    return {"codes": weight.arguments()[0].detach().view(torch.uint8)} | described


def layout_of(weight: QuantizedWeight) -> Layout:
    entries = {part: float8_as_bytes(tensor) for part, tensor in weight.tensors().items()}
    block_rows, block_columns, parts = weight.blocks
    types = [_TYPES.index(entries[part].dtype if part in entries else None) for part in DESCRIBED_TENSORS]
    contents = sum(byte * _BYTE**place for place, byte in enumerate((parts, *types)))
    return VERSION, weight.number, block_rows, block_columns, contents


def as_version_1(layout: Layout) -> Layout:
    """Version 1 did not list the tensors."""
    return 1, *layout[1:-1], layout[-1] % _BYTE


def entries_of(state_dict: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What lies under the weight's name, by the rest of each key."""
    return {key[len(name) + 1 :]: value for key, value in state_dict.items() if key.startswith(f"{name}.")}


def is_placeholder(value: object) -> bool:
    """Whether this is the empty tensor that a saved model has under a quantised weight's own name."""
    return isinstance(value, Tensor) and value.shape == (0,)


def read_stored(entries: Mapping[str, Any], name: str) -> QuantizedWeight:
    """The weight that has exactly these entries, sharing their memory. Only the layout's values are read."""
    for part in ("layout", "codes", "scale"):
        if part not in entries:
            raise ValueError(f"{name}.{part} is missing; a quantised weight is stored as layout, codes and scale")
    for part, value in entries.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}.{part} must be a tensor, but is {type(value).__name__}")
    layout = _read_layout(entries["layout"], name)
    version, number, block_rows, block_columns, contents = layout
    if entries["codes"].dtype != torch.uint8:
        raise ValueError(
            f"{name}.codes must be uint8, but is {entries['codes'].dtype}; do not cast a quantised state_dict"
        )
    if version > 1:
        _check_listed(contents, entries, name)
    descriptor = next(descriptor for descriptor in FORMAT_TYPES.values() if descriptor.number == number)
    blocks = (block_rows, block_columns, contents % _BYTE)
    try:
        weight = descriptor.from_parts(entries["codes"], entries["scale"], entries.get(descriptor.extra), blocks)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error
    if unused := sorted(entries.keys() - {"layout", "codes", *weight.tensors()}):
        raise ValueError(f"{name}.{unused[0]} is no part of a weight in {weight.format}")
    if layout not in (expected := layout_of(weight), as_version_1(expected)):
        raise ValueError(f"{name}.layout is {list(layout)}, which describes no weight in {weight.format}")
    return weight


def _read_layout(tensor: Tensor, name: str) -> Layout:
    if tensor.is_meta:
        raise ValueError(f"{name}.layout is on the meta device, so it has no values to load")
    layout = tuple(tensor.flatten().tolist()) if tensor.dtype == torch.int64 else ()
    if layout and layout[0] > VERSION:
        raise ValueError(
            f"{name} is stored in version {layout[0]}, but this release reads up to {VERSION}; upgrade moe-hal"
        )
    if len(layout) != _LAYOUT_LENGTH or min(layout) < 0 or 0 in layout[:2]:
        raise ValueError(
            f"{name}.layout must be 5 integers (int64) that begin with a version and a format, but is {tensor}"
        )
    if layout[1] not in {descriptor.number for descriptor in FORMAT_TYPES.values()}:
        raise ValueError(f"{name} is stored in format {layout[1]}, which this release does not know; upgrade moe-hal")
    return layout


def _check_listed(contents: int, entries: Mapping[str, Tensor], name: str) -> None:
    for place, part in enumerate(DESCRIBED_TENSORS, 1):
        number = contents // _BYTE**place % _BYTE
        if number >= len(_TYPES):
            raise ValueError(f"{name}.{part} has type {number}, which this release does not know; upgrade moe-hal")
        listed, found = _TYPES[number], entries[part].dtype if part in entries else None
        if listed is None and found is not None:
            raise ValueError(f"{name}.{part} belongs to another weight: {name}.layout lists no such tensor")
        if found is None and listed is not None:
            raise ValueError(f"{name}.{part} is missing, though {name}.layout lists it")
        if found != listed:
            raise ValueError(
                f"{name}.{part} is {found}, but {name}.layout says {listed}; it was cast, or belongs to another weight"
            )
