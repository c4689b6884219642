"""Adapters on quantised dense layers. PEFT runs them itself, beside the layer, but cannot change its codes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from moe_hal.layers.linear import DenseMatrix
from moe_hal.layers.weight_slots import replace_weights, tied_groups
from moe_hal.weights.stored_matrix import StoredMatrix


def is_plain_lora(wrapper: nn.Module) -> bool:
    """Whether this adapter only calls the layer inside it. DoRA and others compute with its weight."""
    kind = type(wrapper)
    is_lora = kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in ("Linear", "Embedding")
    return is_lora and not getattr(wrapper, "lora_variant", None)


@contextmanager
def codes_untargeted(tuner: Any, model: nn.Module) -> Iterator[None]:
    """Codes are a module inside their layer, which a pattern such as `.*_proj.*` would match too."""
    codes = {path for path, module in model.named_modules(remove_duplicate=False) if isinstance(module, StoredMatrix)}
    matches = tuner._check_target_module_exists
    vars(tuner)["_check_target_module_exists"] = lambda config, key: key not in codes and matches(config, key)
    try:
        yield
    finally:
        vars(tuner).pop("_check_target_module_exists", None)


def follow_parameters(model: nn.Module) -> None:
    """For after a cast of each parameter's `data`, which no module hears of."""
    types = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    for module in model.modules() if len(types) == 1 else ():
        if isinstance(module, StoredMatrix):
            (module.float_type,) = types


def check_mergeable(model: nn.Module) -> None:
    """Raises before any adapter is merged, if one of them could not be."""
    holders = Counter(id(module._modules.get("weight")) for module in model.modules())
    for path, wrapper in model.named_modules():
        layer: Any = wrapper._modules.get("base_layer")
        if layer is not None and isinstance(layer._modules.get("weight"), StoredMatrix):
            if holders[id(layer.weight)] > 1 or not isinstance(layer, nn.Linear):
                raise _refusal(path, "is an embedding or tied to another layer")
            check_layer_mergeable(wrapper, path)


def check_layer_mergeable(wrapper: Any, label: str) -> None:
    if not is_plain_lora(wrapper) or any(wrapper.lora_bias.values()):
        raise _refusal(label, "has an adapter that is not a plain LoRA")


def dequantize_copy(copy: nn.Module) -> None:
    """`modules_to_save` trains its copy of a module in full, and stores it as floats."""
    layers = (module for module in copy.modules() if isinstance(module._modules.get("weight"), StoredMatrix))
    groups = tied_groups(map(DenseMatrix, layers))
    replace_weights({slots: slots[0].held.dequantize(slots[0].float_type) for slots in groups})


def _refusal(label: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot merge into {label}, which is quantised and {reason}; leave the adapter unmerged, which is exact, or "
        "call dequantize() first"
    )
