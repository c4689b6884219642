"""Chooses which of a model's dense weights a recipe rounds. The model need not have its weights yet."""

import re
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_hal.integrations.transformers.dense_layers import dense_layers, dense_matrices, with_tied
from moe_hal.layers.linear import DenseMatrix
from moe_hal.weights.quantize import quantize

_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
_COPIES = (".modules_to_save.", ".original_module.")


class DensePlan(NamedTuple):
    """What a recipe does to a model.

    Attributes:
        rounded: For each weight that it rounds, the slots that hold it, by key.
        passed_over: Why a weight that the user would expect to be rounded is not, by key.
    """

    rounded: list[dict[str, DenseMatrix]]
    passed_over: dict[str, str]

    def warn(self) -> None:
        for reason in dict.fromkeys(self.passed_over.values()):
            first, *rest = (key for key, given in self.passed_over.items() if given == reason)
            others = f" and {len(rest)} more" if rest else ""
            warnings.warn(f"replace_linears does not round {first}{others}: {reason}", stacklevel=3)


def plan_dense(
    model: nn.Module,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    tied: bool = False,
    exclude: Sequence[str] = (),
) -> DensePlan:
    """The arguments are those of `replace_linears`. It raises if they would round nothing."""
    recipe: dict[str, Any] = {"format": format, "group_size": group_size, "zero_points": zero_points}
    matrices, kept = dense_matrices(model), _kept_in_floats(model, exclude)
    linears = [key for key, matrix in matrices.items() if isinstance(matrix.module, nn.Linear)]
    plan = DensePlan([], {})
    for keys in with_tied(model, matrices, linears):
        slots = {key: matrices[key] for key in keys if key in matrices}
        is_tied = len(slots) < len(keys) or len(set(slots.values())) > 1
        if (is_tied and not tied) or kept.intersection(keys) or any(map(_is_foreign, slots.values())):
            continue
        key = next(key for key in keys if key in linears)
        if slots[key].is_quantized:
            if slots[key].held.format != format:
                plan.passed_over[key] = f"it is in {slots[key].held.format} already; call model.dequantize() first"
        elif others := [each for each in keys if each not in slots]:
            plan.passed_over[key] = f"it is tied to {others[0]}, which the model needs as floats"
        elif misfit := _misfit(slots[key], recipe):
            plan.passed_over[key] = misfit
        else:
            plan.rounded.append(slots)
    if not plan.rounded:
        for key, reason in plan.passed_over.items():
            raise ValueError(f"cannot quantise {key}: {reason}")
        raise ValueError(f"{type(model).__name__} has no dense layer left to quantise")
    return plan


def _is_foreign(matrix: DenseMatrix) -> bool:
    """Whether another library has quantised it within torch's own class, as torchao does."""
    weight = matrix.held
    if not isinstance(weight, Tensor) or hasattr(weight, "device_mesh"):
        return False
    return type(weight) not in (nn.Parameter, Tensor) or not weight.is_floating_point() or weight.itemsize == 1


def _misfit(matrix: DenseMatrix, recipe: dict[str, Any]) -> str | None:
    try:
        quantize(torch.empty(matrix.shape, device="meta"), **recipe)
    except ValueError as error:
        return str(error)
    return None


def _kept_in_floats(model: nn.Module, exclude: Sequence[str]) -> set[str]:
    """Those that the user names, that the model wants in fp32, or that PEFT trains in full; and a task's head."""
    if isinstance(exclude, str) or not all(isinstance(pattern, str) for pattern in exclude):
        raise TypeError(f"exclude must be a list of names, like ['lm_head'], but is {exclude!r}")
    keys = [layer.key for layer in dense_layers(model)]
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    for pattern in exclude:
        if not _named(paths, pattern):
            raise ValueError(f"exclude has {pattern!r}, which names no module of {type(model).__name__}")
    kept = {key for pattern in exclude for key in _named(keys, pattern)}
    precise = {name for module in model.modules() for each in _FP32_LISTS for name in getattr(module, each, None) or ()}
    kept.update(key for key in keys for name in precise if re.search(rf"(^|\.){name.replace('*', '.*')}(\.|$)", key))
    return kept | _task_head(model) | {key for key in keys if any(step in key for step in _COPIES)}


def _task_head(model: Any) -> set[str]:
    """A classifier's head is tiny, and often starts as random numbers, which rounding would freeze."""
    if not isinstance(model, PreTrainedModel) or model.can_generate():
        return set()
    others = {*model.base_model.modules(), model.get_output_embeddings()}
    return {layer.key for layer in dense_layers(model) if layer.module not in others}


def _named(paths: Iterable[str], pattern: str) -> list[str]:
    """Those that have these whole steps anywhere in them."""
    return [path for path in paths if fnmatchcase(f".{path}.", f"*.{pattern}.*")]
