"""The one place that reads an experts module's weights."""

from collections.abc import Callable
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


def read_weights(module: Any, part: Callable[[Any], Any] | None = None) -> ModuleWeights:
    """Reads them afresh on every call, since offloading, sharding and parametrizations all swap the tensors.

    `part` gives this rank's part of each, where they are sharded.
    """
    w13, w2, b13, b2 = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj, None, None
    if module.has_bias:
        b13, b2 = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias
    if part is not None:
        w13, w2, b13, b2 = part(w13), part(w2), part(b13), part(b2)
    return ModuleWeights(_by_output_row(w13, module.is_transposed), _by_output_row(w2, module.is_transposed), b13, b2)


def _by_output_row(weight: Tensor | StoredWeight, is_transposed: bool) -> Tensor | QuantizedWeight:
    if isinstance(weight, StoredWeight):
        return weight.unwrap()
    return weight.mT if is_transposed else weight
