"""Shows PEFT a quantised or sharded weight as the whole float parameter that it stands for.

PEFT then finds, sizes, nests and names the adapters exactly as it does on the float model, so their files fit both.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from moe_hal.integrations.peft.targets import is_matrix, is_quantized, is_sharded, parameter_names
from moe_hal.layers.expert_weights import ExpertWeights
from moe_hal.layers.weight_slots import WeightSlot


class _StandIn(nn.Parameter):
    """It takes no memory, and its NaNs would show if anything computed with it."""

    weight: Any

    def __deepcopy__(self, copies: dict[int, Any]) -> "_StandIn":
        """`modules_to_save` and `layer_replication` copy modules."""
        other = _StandIn(self.data, self.requires_grad)
        other.weight = copy.deepcopy(self.weight, copies)
        return other


def needs_stand_in(module: nn.Module, name: str) -> bool:
    return is_matrix(module, name) and (is_quantized(module, name) or (is_sharded(module) and hasattr(module, name)))


def stand_in(module: Any, name: str) -> nn.Parameter:
    slot = WeightSlot(module, name)
    if isinstance(module, ExpertWeights):
        shape = module._whole_shape(name)
    else:
        from moe_hal.integrations.transformers.matrices import ExpertMatrix  # transformers is optional.

        shape = ExpertMatrix(module, name).float_shape
    value = torch.full((), torch.nan, dtype=slot.float_type, device=slot.held.device)
    result = _StandIn(value.expand(shape), slot.held.trainable if slot.is_quantized else slot.held.requires_grad)
    result.weight = slot.held
    return result


@contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    """Swaps each quantised weight, which is a module, for a parameter."""
    try:
        for module in list(model.modules()):
            if order := parameter_names(module):
                _swap_out(module, order)
        yield
    finally:
        for module in list(model.modules()):  # Copies too.
            for name, parameter in list(module._parameters.items()):
                if isinstance(parameter, _StandIn):
                    parameter.weight.trainable = parameter.requires_grad
                    module._modules[name] = parameter.weight
                    del module._parameters[name]


def _swap_out(module: nn.Module, order: tuple[str, ...]) -> None:
    quantized = [name for name in order if is_quantized(module, name)]
    for name in quantized:
        module._parameters[name] = stand_in(module, name)
        del module._modules[name]
    # A change of form puts the weights after the biases. A class from elsewhere may have another order of its own.
    if quantized or type(module).__module__.startswith(("moe_hal.", "transformers.")):
        for name in order:
            if name in module._parameters:
                module._parameters[name] = module._parameters.pop(name)
