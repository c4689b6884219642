"""The one place that knows how an experts module holds its weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moe_hal.layers.shortcuts import member
from moe_hal.weights.stored import StoredWeight

Part = Callable[[Any], Any] | None


def has_separate_matrices(module: Any) -> bool:
    """Whether it has DBRX's three or JetMoE's one, and not the `w13` and `w2` of `fused_experts`."""
    return "separate_matrices" in module.__dict__


def matrix_names(module: Any) -> tuple[str, ...]:
    """In the order in which they are applied."""
    if has_separate_matrices(module):
        names: tuple[str, ...] = module.separate_matrices
        return names
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_transposed(module: Any, name: str) -> bool:
    """Whether the floats of this matrix go by input and then by output."""
    return bool(name in module.transposed_matrices if has_separate_matrices(module) else module.is_transposed)


def as_stack(module: Any, name: str, floats: Tensor) -> Tensor:
    """A view as [E, out, in], of floats that are laid out as this matrix's parameter is."""
    if floats.ndim == 2:  # DBRX's experts lie end to end.
        floats = floats.unflatten(0, (module.moe_num_experts, -1))
    return floats.mT if is_transposed(module, name) else floats


def read_matrix(module: Any, name: str) -> Any:
    """As `grouped_gemm` takes it."""
    held = member(module, name)
    return held if isinstance(held, StoredWeight) else as_stack(module, name, held)


def read_weights(module: Any, part: Part = None) -> tuple[Any, Any, Tensor | None, Tensor | None]:
    """`w13`, `w2`, `b13` and `b2`, as `fused_experts` takes them. `part` gives this rank's part of each.

    They are read afresh on every call, since offloading, sharding and parametrizations all swap the tensors.
    """
    up = "gate_up_proj" if module.has_gate else "up_proj"
    w13, w2, b13, b2 = member(module, up), member(module, "down_proj"), None, None
    if module.has_bias:
        b13, b2 = member(module, f"{up}_bias"), member(module, "down_proj_bias")
    if part is not None:
        w13, w2, b13, b2 = part(w13), part(w2), part(b13), part(b2)
    if module.is_transposed:
        w13, w2 = (w13 if isinstance(w13, StoredWeight) else w13.mT), (w2 if isinstance(w2, StoredWeight) else w2.mT)
    return w13, w2, b13, b2
