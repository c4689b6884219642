"""Refuses an adapter's tensors for experts that do not fit the model, where PEFT and transformers may only warn."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from moe_hal.integrations.peft.targets import ARGUMENTS, runs_on_moe_hal

_PEFT_PREFIX = "base_model.model."
_WRAPPERS = ("base_layer", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def check_fits(model: nn.Module, tensors: Mapping[str, Tensor], adapter: str) -> None:
    """`tensors` go by the model's own keys, where it has them."""
    if not (keys := _for_experts(model, tensors)):
        return
    # Modules, since under ZeRO-3 or FSDP a parameter has the shape of one rank's part.
    places = {unwrapped(path, keep="base_layer"): module for path, module in model.named_modules()}
    for key in keys:
        factor = places.get(unwrapped(key.removesuffix(".weight"), keep="base_layer"))
        if not isinstance(factor, nn.Linear):
            _check_none_dropped(model, [key], adapter)
        elif (found := tensors[key].shape) != (expected := (factor.out_features, factor.in_features)):
            raise _wrong_shape(adapter, key, found, expected)


def check_report(model: nn.Module, report: Any, adapter: str, ignore_mismatched_sizes: bool) -> None:
    """Raises for what transformers' `load_adapter` left out. Only tensors outside the experts may be waived."""
    shapes = {key: both for key, *both in report.mismatched_keys}
    if wrong := _for_experts(model, shapes) or ([] if ignore_mismatched_sizes else list(shapes)):
        raise _wrong_shape(adapter, min(wrong), *shapes[min(wrong)])
    _check_none_dropped(model, report.unexpected_keys, adapter)
    if whole := [key for key in report.unexpected_keys if key.rpartition(".")[2] in ARGUMENTS]:
        raise ValueError(
            f"adapter {adapter!r} has the whole weight {min(whole)}, for which this model has no place; if its experts "
            "are quantised, dequantize them first"
        )


def _wrong_shape(adapter: str, key: str, found: Sequence[int], expected: Sequence[int]) -> ValueError:
    return ValueError(
        f"adapter {adapter!r} has {key} of shape {list(found)}, but this model and the rank in its config need "
        f"{list(expected)}; it was made for another model, or its config has another r or rank_pattern"
    )


def _check_none_dropped(model: nn.Module, unexpected: Iterable[str], adapter: str) -> None:
    if dropped := _for_experts(model, unexpected):
        raise ValueError(
            f"adapter {adapter!r} has {min(dropped)}, for which this model has no place; it was made for another "
            "model, or its config has other target_parameters"
        )


def _for_experts(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """The keys of factors for experts that moe_hal runs, or for their like in a layer that the model lacks."""
    places = tuple(f"{_in_any_layer(path)}." for path, module in model.named_modules() if runs_on_moe_hal(module))
    return [key for key in keys if re.search(r"\.lora_[AB]\.", key) and _in_any_layer(key).startswith(places)]


def _in_any_layer(path: str) -> str:
    return re.sub(r"\b\d+\b", "*", unwrapped(path))


def unwrapped(path: str, keep: str = "") -> str:
    return ".".join(step for step in path.split(".") if step == keep or step not in _WRAPPERS).removeprefix(
        _PEFT_PREFIX
    )
