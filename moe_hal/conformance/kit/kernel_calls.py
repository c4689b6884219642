"""Each kernel as a function in the operators' style, so that a case can call it by itself.

A backend's fused kernels hide some of its basic ones from the operators, and the operators hide some outputs.
"""

import torch
from torch import Tensor

from moe_hal.backend import ExpertWeights, RouteOptions, SortedRoutes, composed
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.memory import empty
from moe_hal.backend.selection import get_backend
from moe_hal.ops.align import aligned_blocks
from moe_hal.options import Activation, as_activation
from moe_hal.reference.formulas import sum_dtype
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.operand import Weight, WeightForRoundedRows

AnyWeight = Tensor | QuantizedWeight
Named = dict[str, Tensor]


def select_topk(values: Tensor, top_k: int, device: str) -> Tensor:
    out = _indices(values, len(values), top_k)
    _kernels(device).select_topk(values, out)
    return out


def sort_routes(
    ids: Tensor, num_experts: int, block_size: int | None, device: str, expert_map: Tensor | None = None
) -> SortedRoutes:
    """With a `block_size` it is called as `align` calls it, and with None as everything else does."""
    out = composed.empty_routes(ids, num_experts)
    if block_size is not None:
        blocks = aligned_blocks(ids.numel(), num_experts, block_size)
        order = _indices(ids, blocks * block_size)
        out = out._replace(order=order, block_experts=_indices(ids, blocks), length=_indices(ids, 1))
    _kernels(device).sort_routes(ids, expert_map, block_size or 1, out)
    return out


def gather_rows(x: Tensor, routes: Tensor, top_k: int, device: str) -> Tensor:
    out = _floats(x, len(routes), x.shape[1])
    _kernels(device).gather_rows(x, routes, top_k, out)
    return out


def untransposed_gemm(rows: Tensor, weight: AnyWeight, offsets: Tensor, device: str, wide: bool = False) -> Tensor:
    out = _floats(rows, len(rows), weight.shape[2], wide=wide)
    _kernels(device).grouped_gemm(rows, _operand(weight), offsets, None, True, out)
    return out


def grouped_weight_grad(grad: Tensor, rows: Tensor, offsets: Tensor, device: str, wide: bool = False) -> Tensor:
    out = _floats(rows, len(offsets), grad.shape[1], rows.shape[1], wide=wide)
    _kernels(device).grouped_weight_grad(grad, rows, offsets, out)
    return out


def composed_route(logits: Tensor, top_k: int, options: RouteOptions, device: str) -> Named:
    """`route` from the backend's `select_topk`, whether or not it has a fused kernel."""
    weights, ids = _floats(logits, len(logits), top_k, wide=True), _indices(logits, len(logits), top_k)
    composed.fused_route(_kernels(device), logits, options, weights, ids)
    return {"weights": weights, "ids": ids}


def fused_permute(x: Tensor, ids: Tensor, num_experts: int, expert_map: Tensor | None, device: str) -> Named:
    routes, rows = composed.empty_routes(ids, num_experts), _floats(x, ids.numel(), x.shape[1])
    _kernels(device).fused_permute(x, ids, expert_map, routes, rows)
    return {"rows": rows, "order": routes.order, "offsets": routes.offsets, "slots": routes.slots}


def fused_experts(
    x: Tensor,
    w13: AnyWeight,
    w2: AnyWeight,
    weights: Tensor,
    ids: Tensor,
    device: str,
    activation: str | Activation = "silu",
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    expert_map: Tensor | None = None,
    compose: bool = False,
    quantize_activations: bool = False,
) -> Named:
    """The result and the pre-activation. With `compose`, they come from the backend's basic kernels."""
    kernels = _kernels(device)
    operands = (_operand(weight, quantize_activations) for weight in (w13, w2))
    experts = kernels.with_declared_rounding(ExpertWeights._make((*operands, b13, b2, as_activation(activation))))
    out, preactivation = _floats(x, *x.shape), _floats(x, ids.numel(), w13.shape[1])
    if compose:
        composed.fused_experts(kernels, x, experts, weights, ids, expert_map, out, preactivation)
    else:
        kernels.fused_experts(x, experts, weights, ids, expert_map, out, preactivation)
    return {"out": out, "preactivation": preactivation}


def fused_activation_grad(
    preactivation: Tensor, grad_hidden: Tensor, weights: Tensor, activation: Activation, device: str
) -> Named:
    outputs = {
        "grad_preactivation": _floats(preactivation, *preactivation.shape),
        "weighted_hidden": _floats(grad_hidden, *grad_hidden.shape),
        "grad_weights": _floats(weights, len(weights)),
    }
    _kernels(device).fused_activation_grad(preactivation, grad_hidden, weights, activation, *outputs.values())
    return outputs


def _kernels(device: str) -> Dispatcher:
    return get_backend(device).dispatcher


def _operand(weight: AnyWeight, rounding: bool = False) -> Weight:
    if not isinstance(weight, QuantizedWeight):
        return Weight("dense", weight)
    return WeightForRoundedRows._make(weight.operand()) if rounding else weight.operand()


def _indices(beside: Tensor, *shape: int) -> Tensor:
    return empty(shape, torch.int32, beside.device)


def _floats(like: Tensor, *shape: int, wide: bool = False) -> Tensor:
    return empty(shape, sum_dtype(like.dtype) if wide else like.dtype, like.device)
