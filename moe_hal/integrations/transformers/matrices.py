"""Finds a model's expert matrices, and swaps them for others."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.integrations.transformers.dense_layers import dense_matrices, has_quantized_dense
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered, experts_modules
from moe_hal.integrations.transformers.weights import as_stack, has_separate_matrices, is_transposed, matrix_names
from moe_hal.layers.weight_loading import saved_path
from moe_hal.layers.weight_slots import WeightSlot, replace_weights
from moe_hal.weights.formats import QuantizedWeight

# How the key of each ends. DBRX's and JetMoE's own names are too common to stand alone.
MATRIX_NAMES = (
    *("gate_up_proj", "up_proj", "down_proj"),
    *("mlp.w1", "mlp.v1", "mlp.w2"),
    *("input_linear.weight", "output_linear.weight"),
)
# The same for any weight that may be stored as codes.
WEIGHT_NAMES = (*MATRIX_NAMES, "weight")


class ExpertMatrix(WeightSlot):
    """One of an experts module's weights. Quantised, it is [E, out, in] however the module lays out its floats."""

    @property
    def is_transposed(self) -> bool:
        return is_transposed(self.module, self.name)

    @property
    def is_flat(self) -> bool:
        """Whether its floats have the experts end to end, in two dimensions."""
        return hasattr(self.module, "moe_num_experts") and has_separate_matrices(self.module)

    @property
    def shape(self) -> torch.Size:
        shape: torch.Size = self.held.shape
        return shape if self.is_quantized else self.as_stack(torch.empty(shape, device="meta")).shape

    @property
    def float_shape(self) -> torch.Size:
        return self.as_held(torch.empty(self.shape, device="meta")).shape

    @property
    def legend(self) -> str:
        return "of the config's experts"

    def floats(self) -> Tensor:
        """The unquantised weight as [E, out, in]."""
        return self.as_stack(self.held)

    def as_stack(self, values: Tensor) -> Tensor:
        """The inverse of `as_held`, as a view."""
        return as_stack(self.module, self.name, values)

    def as_held(self, values: Tensor) -> Tensor:
        values = values.mT.contiguous() if self.is_transposed else values
        return values.flatten(0, 1) if self.is_flat else values

    def install(self, weight: QuantizedWeight) -> None:
        """Puts `weight` on the same device."""
        replace_weights({(self,): weight.to(self.held.device)})
        pin_implementation([self.module])


def expert_matrices(model: nn.Module) -> dict[str, ExpertMatrix]:
    """By the key that each has in a `state_dict`. A module that has two names is there under both."""
    served = set(experts_modules(model))
    return {
        f"{saved_path(path)}.{name}".removeprefix("."): ExpertMatrix(module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        if module in served
        for name in matrix_names(module)
    }


def has_quantized_experts(model: nn.Module) -> bool:
    return any(matrix.is_quantized for matrix in expert_matrices(model).values())


def all_matrices(model: nn.Module) -> dict[str, WeightSlot]:
    """The experts' weights, and the dense ones that are codes or could be."""
    return {**expert_matrices(model), **dense_matrices(model)}


def has_quantized_weights(model: nn.Module) -> bool:
    return has_quantized_experts(model) or has_quantized_dense(model)


def has_quantized_entries(keys: Iterable[str]) -> bool:
    """Whether a `state_dict` with these keys holds quantised weights."""
    endings = tuple(f"{name}.layout" for name in WEIGHT_NAMES)
    return any(key.endswith(endings) for key in keys)


class PinnedConfig:
    """A model's config as quantised experts see it. Only moe_hal can run them, whatever the model is later set to."""

    _experts_implementation = IMPLEMENTATION

    def __init__(self, config: Any) -> None:
        self.model_config = config

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ensure_registered()

    def __getattr__(self, name: str) -> Any:
        if name == "model_config" or name.startswith("__"):  # Copying and unpickling ask before it is set.
            raise AttributeError(name)
        return getattr(self.model_config, name)


def pin_implementation(modules: Iterable[Any]) -> None:
    """Pins the config of each of these experts modules that is quantised, and frees the others'."""
    for module in modules:
        config = module.config.model_config if isinstance(module.config, PinnedConfig) else module.config
        quantized = any(ExpertMatrix(module, name).is_quantized for name in matrix_names(module))
        module.config = PinnedConfig(config) if quantized else config
