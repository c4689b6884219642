"""The `MoE` layer as a function in the operators' style."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.conformance.kit.inputs import Arguments, matrices, normal
from moe_hal.layers.moe import MoE


def build_layer(
    router: Tensor, w13: Tensor, w2: Tensor, shared_w13: Tensor | None, shared_w2: Tensor | None, **options: Any
) -> tuple[MoE, dict[str, Tensor]]:
    """A layer of these tensors' shapes, and the tensors by their names in it."""
    experts, hidden, width = w2.shape
    parameters = {"router.weight": router, "experts.w13": w13, "experts.w2": w2}
    if shared_w13 is not None and shared_w2 is not None:
        parameters |= {"shared.w13": shared_w13, "shared.w2": shared_w2}
    return MoE(
        hidden, width, experts, num_shared_experts=int(shared_w2 is not None), dtype=w2.dtype, **options
    ), parameters


def moe_layer(x: Tensor, mask: Tensor | None = None, **arguments: Any) -> Tensor:
    layer, parameters = build_layer(**arguments)
    result: Tensor = torch.func.functional_call(layer, parameters, (x, mask))
    return result


def layer_arguments(tokens: int, hidden: int, dtype: torch.dtype) -> Arguments:
    """Four experts and a shared one. No token is near a tie, so every right backend makes the oracle's choices."""
    router, width = matrices(1, 4, hidden, dtype)[0], hidden // 2
    x = normal(2 * tokens + 8, hidden, dtype=dtype)
    gaps = (x.double() @ router.double().T).sort(1).values.diff(dim=1).amin(1)
    return {
        "x": x[gaps > 0.02][:tokens],
        "router": router,
        "w13": matrices(4, 2 * width, hidden, dtype),
        "w2": matrices(4, hidden, width, dtype),
        "shared_w13": matrices(1, 2 * width, hidden, dtype),
        "shared_w2": matrices(1, hidden, width, dtype),
        "top_k": 2,
    }
