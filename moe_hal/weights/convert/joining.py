"""Builds a layer's weights from matrices of one form."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from moe_hal.weights.formats import INT4_DEFAULT_ZERO, Fp8Weight, Nvfp4Weight, QuantizedWeight

_Weight = TypeVar("_Weight", bound=QuantizedWeight)


def join_gate_up(gate: _Weight, up: _Weight) -> _Weight:
    """Two [E, I, H] weights as one `w13`. Each keeps its own scales and factor, even where blocks do not divide I."""
    if not (isinstance(gate, Fp8Weight) and isinstance(up, Fp8Weight)):
        return dataclasses.replace(gate, **_concatenated([gate, up], 1))
    if gate.block is None:
        return dataclasses.replace(gate, **_concatenated([_with_row_scales(gate), _with_row_scales(up)], 1))
    if gate.parts != 1:
        raise ValueError("gate has parts=2, so it holds gate and up already")
    return dataclasses.replace(gate, **_concatenated([gate, up], 1), parts=2)


def stack(experts: Sequence[_Weight]) -> _Weight:
    """Weights of one form, as one weight with all their experts in order."""
    if not experts:
        raise ValueError("experts is empty; stack needs at least one weight")
    return dataclasses.replace(experts[0], **_concatenated(experts, 0))


def form_of(weight: QuantizedWeight) -> str:
    """What must be the same in weights that are joined."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"only quantised weights can be joined, not {type(weight).__name__}; use torch.cat")
    form = f"{type(weight).__name__} {list(weight.shape[1:])}, scale {list(weight.tensors()['scale'].shape[1:])}"
    if isinstance(weight, Fp8Weight) and weight.block is not None:
        form += f", block {tuple(weight.block)}, parts {weight.parts}"
    return form


def _concatenated(weights: Sequence[QuantizedWeight], axis: int) -> dict[str, Any]:
    """Each field of the weights, joined along `axis`."""
    forms = {form_of(weight) + (f", {weight.shape[0]} experts" if axis else "") for weight in weights}
    if len(forms) > 1:
        raise ValueError(
            f"weights of different forms cannot be joined: {'; '.join(sorted(forms))}. Try convert.common_form first"
        )
    fields = [weight.tensors() for weight in weights]
    if any("zeros" in tensors for tensors in fields):
        for tensors in fields:
            tensors.setdefault("zeros", torch.full_like(tensors["scale"], INT4_DEFAULT_ZERO, dtype=torch.uint8))
    if isinstance(weights[0], Nvfp4Weight):
        _line_up_factors(fields, axis)
    return {name: torch.cat([tensors[name] for tensors in fields], axis) for name in fields[0]}


def _line_up_factors(fields: list[dict[str, torch.Tensor]], axis: int) -> None:
    by_halves = any(tensors["factor"].ndim == 2 for tensors in fields)
    if axis and by_halves:
        raise ValueError("this NVFP4 weight has a factor for each half of its rows, so it holds gate and up already")
    for tensors in fields:
        if tensors["factor"].ndim == 1 and (axis or by_halves):
            tensors["factor"] = tensors["factor"][:, None].expand(-1, 2 if by_halves else 1)


def _with_row_scales(weight: Fp8Weight) -> Fp8Weight:
    """Spells out scales that whole matrices share, so that any two such weights can be joined."""
    if weight.block is not None:
        return weight
    experts, rows, _ = weight.shape
    scale = weight.scale.reshape(experts, -1, 1)
    return Fp8Weight(weight.codes, scale.repeat_interleave(rows // scale.shape[1], 1))
