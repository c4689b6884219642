"""What `fused_experts` does, for an activation that is Python code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.ops.combine import combine
from moe_hal.ops.grouped_gemm import grouped_gemm
from moe_hal.ops.lora import update_in_steps
from moe_hal.ops.permute import permute
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.lora import Lora


def experts_in_steps(
    x: Tensor,
    w13: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: Callable[[Tensor], Tensor],
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    expert_map: Tensor | None = None,
    quantize_activations: bool = False,
    lora13: Lora | None = None,
    lora2: Lora | None = None,
    device: Device = None,
    after: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """Calls `activation` between two grouped GEMMs, and `after` on the second's rows and each row's expert."""
    local = w13.shape[0]
    known = local if expert_map is None else expert_map.shape[0]
    rows, offsets, slots = permute(x, ids, known, expert_map=expert_map, device=device)
    ends = offsets[:local]

    def gemm(rows: Tensor, weight: Any, bias: Tensor | None, name: str, lora: Lora | None) -> Tensor:
        result = grouped_gemm(rows, weight, ends, bias=bias, quantize_activations=quantize_activations, device=device)
        return result if lora is None else result + update_in_steps(name, rows, lora, weight.shape, ends, device)

    rows = gemm(rows, w13, b13, "lora13", lora13)
    if isinstance(activation, nn.Module) and any(each.requires_grad for each in activation.parameters()):
        # Unused rows are zeros, where a slope may be infinite, and 0 · inf would reach the parameters' gradients.
        rows = torch.where(torch.arange(rows.shape[0], device=rows.device)[:, None] < offsets[-1], rows, 1)
    rows = gemm(activation(rows).to(rows.dtype), w2, b2, "lora2", lora2)
    if after is not None:
        # Leaving out the last offset gives the unused rows after it a valid expert too.
        numbers = torch.arange(rows.shape[0], device=rows.device)
        rows = after(rows, torch.bucketize(numbers, offsets[: local - 1], right=True))
    return combine(rows, slots, weights, device=device)
