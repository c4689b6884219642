"""Experts within `modules_to_save`, which PEFT copies, trains in full and stores whole."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from moe_hal.integrations.peft.loading import unwrapped
from moe_hal.integrations.peft.targets import ARGUMENTS, parameter_names
from moe_hal.layers.weight_slots import TRAINED_IN_FULL
from moe_hal.weights.stored import StoredWeight
from moe_hal.weights.stored_form import DESCRIBED_TENSORS


def check_saved_modules_train(model: nn.Module, config: Any) -> None:
    """PEFT would copy the codes, and train everything but them. A dense layer's copy gets floats instead."""
    names = () if config.inference_mode else getattr(config, "modules_to_save", None) or ()
    endings = tuple(f".{name}" for name in names)
    for path, module in model.named_modules():
        if f".{path}".endswith(endings) and any(type(part) is StoredWeight for part in module.modules()):
            raise ValueError(
                f"modules_to_save would train {path} in full, but its experts are quantised; dequantize them, or adapt "
                "them with target_parameters"
            )


def mark(copy: nn.Module, trained_in_full: bool) -> None:
    """Experts do not know what holds them, and must refuse codes while PEFT's wrapper does."""
    for experts in filter(parameter_names, copy.modules()):
        vars(experts)[TRAINED_IN_FULL] = trained_in_full


def check_same_forms(model: nn.Module, keys: Iterable[str], adapter: str) -> None:
    """PEFT looks up each of its copy's own keys in the adapter, and raises a bare KeyError if one is not there."""
    stored, held = _forms(keys), _forms(_keys_of_copies(model, adapter))
    for name in (name for name in held if name in stored and stored[name] != held[name]):
        step = "call dequantize() on the experts" if stored[name] == {""} else "quantise them as its model's were"
        raise ValueError(
            f"adapter {adapter!r} has the whole weight {name} as {_described(stored[name])}, but this model has it as "
            f"{_described(held[name])}; {step} first"
        )


def _keys_of_copies(model: nn.Module, adapter: str) -> Iterable[str]:
    for path, module in model.named_modules():
        if isinstance(copies := module._modules.get("modules_to_save"), nn.ModuleDict) and adapter in copies:
            yield from (f"{path}.{key}" for key in module.adapter_state_dict_load_map(adapter))


def _forms(keys: Iterable[str]) -> dict[str, set[str]]:
    """The entries of each experts' weight. Floats have one, with no name of its own."""
    forms: dict[str, set[str]] = {}
    for key in map(unwrapped, keys):
        name, _, part = key.rpartition(".")
        if part in ARGUMENTS:
            forms.setdefault(key, set()).add("")
        elif name.rpartition(".")[2] in ARGUMENTS and part in ("codes", *DESCRIBED_TENSORS):
            forms.setdefault(name, set()).add(part)
    return forms


def _described(parts: set[str]) -> str:
    return "floats" if parts == {""} else " and ".join(sorted(parts))
