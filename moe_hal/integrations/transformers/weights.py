"""The one place that reads an experts module's weights."""

from typing import Any, NamedTuple

from torch import Tensor

from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored import StoredWeight


class ModuleWeights(NamedTuple):
    """A module's own tensors, or views of them, in the layout that `fused_experts` takes."""

    w13: Tensor | QuantizedWeight
    w2: Tensor | QuantizedWeight
    b13: Tensor | None
    b2: Tensor | None


def read_weights(module: Any) -> ModuleWeights:
    """Reads them afresh on every call, since offloading, sharding and parametrizations all swap the tensors."""
    w13 = _by_output_row(module.gate_up_proj if module.has_gate else module.up_proj, module.is_transposed)
    w2 = _by_output_row(module.down_proj, module.is_transposed)
    if not module.has_bias:
        return ModuleWeights(w13, w2, None, None)
    b13 = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
    return ModuleWeights(w13, w2, b13, module.down_proj_bias)


def _by_output_row(weight: Tensor | StoredWeight, is_transposed: bool) -> Tensor | QuantizedWeight:
    if isinstance(weight, StoredWeight):
        return weight.unwrap()
    return weight.mT if is_transposed else weight
