"""Finds a model's expert matrices, and swaps them for quantised ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored import StoredWeight, replace_weight


class ExpertMatrix(NamedTuple):
    """Where one of an experts module's two weights is. It does not hold the weight, which can so be freed."""

    module: Any
    name: str

    @property
    def held(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def shape(self) -> torch.Size:
        """[E, out, in]."""
        return self.held.shape if isinstance(self.held, StoredWeight) else self.floats().shape

    def floats(self) -> Tensor:
        """The unquantised weight as [E, out, in]."""
        weight: Tensor = self.held
        return weight.mT if self.module.is_transposed else weight

    def install(self, weight: QuantizedWeight) -> None:
        """Puts `weight`, which is [E, out, in] however the module lays out its floats, on the same device."""
        replace_weight(self.module, self.name, StoredWeight(weight.to(self.held.device)))


def expert_matrices(model: nn.Module) -> dict[str, ExpertMatrix]:
    """By the name that each has as a parameter."""
    paths = {module: path for path, module in model.named_modules()}
    return {
        f"{paths[module]}.{name}": ExpertMatrix(module, name)
        for module in experts_modules(model)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    }
