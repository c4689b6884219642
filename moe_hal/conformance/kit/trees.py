"""Reaching the tensors inside arguments and results."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from moe_hal.weights.formats import QuantizedWeight


def map_tensors(change: Callable[[str, Tensor], Tensor], value: Any, name: str = "", *, codes: bool = True) -> Any:
    """`value` with each tensor replaced by change(its name, it). `codes` says whether to enter quantised weights."""

    def inner(key: object, item: Any) -> Any:
        return map_tensors(change, item, f"{name}.{key}" if name else str(key), codes=codes)

    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, QuantizedWeight) and codes:
        return dataclasses.replace(value, **{key: inner(key, item) for key, item in value.tensors().items()})
    if isinstance(value, dict):
        return {key: inner(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, value._fields, value))
    return value


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with its float tensors changed. Quantised weights stay as they are."""
    return map_tensors(lambda _, tensor: change(tensor) if tensor.is_floating_point() else tensor, value, codes=False)


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, value, name)
    return found
