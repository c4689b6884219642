"""Refuses an adapter's tensors for experts that do not fit the model, where PEFT and transformers may only warn."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from moe_hal.integrations.peft.targets import runs_on_moe_hal

_PEFT_PREFIX = "base_model.model."
_WRAPPERS = ("base_layer", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def check_fits(model: nn.Module, tensors: Mapping[str, Tensor], adapter: str) -> None:
    """`tensors` go by the model's own keys, where it has them."""
    if not (keys := _for_experts(model, tensors)):
        return
    # Modules, since under ZeRO-3 or FSDP a parameter has the shape of one rank's part.
    places = {_unwrapped(path, keep="base_layer"): module for path, module in model.named_modules()}
    for key in keys:
        factor = places.get(_unwrapped(key.removesuffix(".weight"), keep="base_layer"))
        if not isinstance(factor, nn.Linear):
            check_none_dropped(model, [key], adapter)
        elif (found := list(tensors[key].shape)) != (expected := [factor.out_features, factor.in_features]):
            legend = "[E·r, in]" if ".lora_A." in key else "[out, r·E]"
            raise ValueError(
                f"adapter {adapter!r} has {key} of shape {found}, but these experts and the rank in its config need "
                f"{legend} = {expected}; it was made for another model, or its config has another r or rank_pattern"
            )


def check_none_dropped(model: nn.Module, unexpected: Iterable[str], adapter: str) -> None:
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
    return re.sub(r"\b\d+\b", "*", _unwrapped(path))


def _unwrapped(path: str, keep: str = "") -> str:
    return ".".join(step for step in path.split(".") if step == keep or step not in _WRAPPERS).removeprefix(
        _PEFT_PREFIX
    )
