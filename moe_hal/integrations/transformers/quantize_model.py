"""Quantises the experts of a loaded model, and turns any of its weights back into floats."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn
from transformers import PreTrainedModel

from moe_hal.integrations.transformers.matrices import (
    ExpertMatrix,
    all_matrices,
    expert_matrices,
    has_quantized_experts,
)
from moe_hal.integrations.transformers.model_config import may_be_a_body, update_config
from moe_hal.integrations.transformers.selection import check_served
from moe_hal.layers.weight_slots import WeightSlot, check_may_freeze, check_replaceable, replace_weights, tied_groups
from moe_hal.weights.quantize import check_finite, quantize


def quantize_experts(
    model: Any,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    progress: bool = True,
    low_memory: bool = False,
) -> Any:
    """Quantises a model's routed experts in place, and makes moe_hal run them. It returns the model.

    All are rounded before the first is replaced, so neither an error nor an interrupt changes anything.

    Args:
        model: A `PreTrainedModel`, or a `PeftModel` around one.
        format, group_size, zero_points: As for `moe_hal.quantize`.
        progress: Show a bar on stderr.
        low_memory: Free each float weight as soon as it is rounded, so that the two forms never both exist. All are
            still checked first, but an interrupt leaves a model with some of each.
    """
    given, model = model, model.get_base_model() if hasattr(model, "get_base_model") else model  # Inside PEFT's.
    options: dict[str, Any] = {"format": format, "group_size": group_size, "zero_points": zero_points}
    matrices = _checked_matrices(model)
    check_recipe(model, **options)
    try:
        round_weights(matrices, options, "experts", progress, low_memory)
    finally:
        if has_quantized_experts(model):
            update_config(model)
    return given


def check_roundable(matrices: Mapping[str, WeightSlot]) -> None:
    for key, matrix in matrices.items():
        check_replaceable(matrix, key)
        check_may_freeze(matrix, key)
        if matrix.held.is_meta:
            raise ValueError(f"{key} is offloaded or not loaded yet, so it has no values to quantise")


def round_weights(
    matrices: Mapping[str, WeightSlot], recipe: Mapping[str, Any], title: str, progress: bool, low_memory: bool
) -> None:
    """`recipe` has the options of `quantize`. Tied weights stay tied."""
    for key, matrix in matrices.items():
        check_finite(matrix.held if matrix.held.ndim == 3 else matrix.floats(), key)
    show = partial(track, description=f"Quantising {title} to {recipe['format']}", console=Console(stderr=True))
    rounded = {}
    for tied in show(tied_groups(matrices.values()), disable=not progress):
        rounded[tied] = quantize(tied[0].floats(), **recipe)
        if low_memory:
            replace_weights({tied: rounded.pop(tied)})
    replace_weights(rounded)


def dequantize_model(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Serves `model.dequantize()`. Each weight gets the type and the trainability that it would have had all along."""
    matrices = {key: matrix for key, matrix in all_matrices(model).items() if matrix.is_quantized}
    for key, matrix in matrices.items():
        check_replaceable(matrix, key)

    def values(matrix: WeightSlot) -> torch.Tensor:
        """Laid out for the module at once, so that only one at a time exists twice."""
        floats: torch.Tensor = matrix.held.dequantize(dtype or matrix.float_type)
        return matrix.as_stack(matrix.as_held(floats)) if isinstance(matrix, ExpertMatrix) else floats

    replace_weights({tied: values(tied[0]) for tied in tied_groups(matrices.values())})
    update_config(model)
    return model


def check_recipe(model: nn.Module, format: str, *, group_size: int | None = None, zero_points: bool = False) -> None:
    """Raises if the options do not fit the experts' shapes. The model need not have its weights yet."""
    for key, matrix in expert_matrices(model).items():
        try:
            quantize(torch.empty(matrix.shape, device="meta"), format, group_size=group_size, zero_points=zero_points)
        except ValueError as error:
            raise ValueError(f"cannot quantise {key}: {error}") from error


def expert_bytes(model: nn.Module) -> dict[str, int]:
    """The memory that the routed experts' matrices take with their scales, by format or float type."""
    return bytes_by_form(expert_matrices(model).values())


def bytes_by_form(matrices: Iterable[WeightSlot]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for matrix, *_ in tied_groups(matrices):
        held = matrix.held
        if matrix.is_quantized:
            kind, size = held.format, held.unwrap().nbytes
        else:
            kind, size = str(held.dtype).removeprefix("torch."), held.nbytes
        sizes[kind] = sizes.get(kind, 0) + size
    return sizes


def _checked_matrices(model: Any) -> dict[str, ExpertMatrix]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, but is {type(model).__name__}")
    check_served(model)
    matrices = expert_matrices(model)
    if not matrices:
        raise ValueError(f"{type(model).__name__} has no experts that moe_hal can serve")
    if getattr(model, "hf_quantizer", None) or has_quantized_experts(model):
        raise ValueError("this model is quantised already; to round it a second time, call model.dequantize() first")
    if may_be_a_body(model):
        raise ValueError(
            f"{type(model).__name__} may be the body of a larger model, whose config must change with it; pass the "
            "whole model, as from_pretrained returned it"
        )
    check_roundable(matrices)
    _check_tied_to_experts_only(model, matrices)
    return matrices


def _check_tied_to_experts_only(model: nn.Module, matrices: dict[str, ExpertMatrix]) -> None:
    keys, places = {id(matrix.held): key for key, matrix in matrices.items()}, set(matrices.values())
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(parameter) in keys and ExpertMatrix(module, name) not in places:
                raise ValueError(f"{keys[id(parameter)]} is tied to {path}.{name}, which would stay in floats")
