"""Quantises the experts of a loaded model."""

from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn
from transformers import PreTrainedModel

from moe_hal.integrations.transformers.from_pretrained import adopt
from moe_hal.integrations.transformers.matrices import ExpertMatrix, expert_matrices
from moe_hal.weights.quantize import check_finite, quantize
from moe_hal.weights.stored import StoredWeight


def quantize_experts(
    model: Any, format: str, *, group_size: int | None = None, zero_points: bool = False, progress: bool = True
) -> Any:
    """Quantises a model's routed experts in place, and makes moe_hal run them. It returns the model.

    Each float weight is freed as soon as it is replaced. All are checked first, so an error changes nothing.

    Args:
        format, group_size, zero_points: As for `moe_hal.quantize`.
        progress: Show a bar on stderr.
    """
    options: dict[str, Any] = {"format": format, "group_size": group_size, "zero_points": zero_points}
    _check_model(model)
    check_recipe(model, **options)
    matrices = expert_matrices(model)
    for key, matrix in matrices.items():
        _check_values(key, matrix)
    adopt(model)
    show = partial(track, description=f"Quantising experts to {format}", console=Console(stderr=True))
    for matrix in show(matrices.values(), disable=not progress):
        matrix.install(quantize(matrix.floats(), **options))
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
    sizes: dict[str, int] = {}
    for matrix in expert_matrices(model).values():
        held = matrix.held
        if isinstance(held, StoredWeight):
            kind, size = held.format, held.unwrap().nbytes
        else:
            kind, size = str(held.dtype).removeprefix("torch."), held.nbytes
        sizes[kind] = sizes.get(kind, 0) + size
    return sizes


def _check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, but is {type(model).__name__}")
    matrices = expert_matrices(model)
    if not matrices:
        raise ValueError(f"{type(model).__name__} has no experts that moe_hal can serve")
    if getattr(model, "hf_quantizer", None) or any(isinstance(m.held, StoredWeight) for m in matrices.values()):
        raise ValueError("this model is quantised already; to round it a second time, call model.dequantize() first")
    # `from_pretrained` leaves this attribute on the outermost model alone.
    if model.base_model is model and not hasattr(model, "_weight_conversions"):
        raise ValueError(
            f"{type(model).__name__} may be the body of a larger model, which could then not save its experts; pass "
            "the whole model, as from_pretrained returned it"
        )


def _check_values(key: str, matrix: ExpertMatrix) -> None:
    if type(matrix.held) is not nn.Parameter or matrix.held.is_meta:
        raise ValueError(f"{key} is offloaded, sharded or parametrized; quantise the experts before doing that")
    check_finite(matrix.held, key)
