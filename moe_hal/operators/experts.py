"""Applying the experts' weights: one grouped GEMM, or the whole block."""

import torch
from torch import Tensor

from moe_hal.backend.contract import ExpertWeights
from moe_hal.backend.selection import Device
from moe_hal.operators import checks
from moe_hal.options import Activation, as_activation
from moe_hal.torch_ops.experts import apply_experts
from moe_hal.torch_ops.gemm import multiply
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.operand import Weight, shape_of


def grouped_gemm(
    rows: Tensor,
    weight: Tensor | QuantizedWeight,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """Multiplies each expert's run of rows by its weight, as `linear` would. Rows after the last run give zeros.

    Args:
        rows: [N, in].
        weight: [E, out, in] with any strides, or a quantised weight.
        offsets: [E], where each expert's rows end.
        bias: [E, out], in any float type.
        out_dtype: `torch.float32` to get the sums unrounded. Left out, the result has the type of `rows`.
    """
    checks.check_floats("rows", rows, "[N, in]", (None, None))
    checks.check_fits_int32("rows", rows.shape[0], "rows")
    rows = checks.autocast(rows)
    operand = _as_operand("weight", weight, "[E, out, in]", (None, None, rows.shape[1]), rows)
    offsets = checks.as_indices("offsets", offsets, "[E]", shape_of(operand)[:1], rows)
    bias = _as_bias("bias", bias, "[E, out]", operand, rows)
    wide = out_dtype is not None and out_dtype != rows.dtype
    if wide and (out_dtype != torch.float32 or rows.dtype == torch.float64):
        raise TypeError(f"out_dtype must be {rows.dtype}, like rows, or float32 for 16-bit rows, but is {out_dtype}")
    return multiply(rows, operand, offsets, checks.device_name(device), bias=bias, wide=wide)


def fused_experts(
    x: Tensor,
    w13: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str | Activation = "silu",
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    expert_map: Tensor | None = None,
    device: Device = None,
) -> Tensor:
    """Gives y[t] = Σ_k weights[t, k] · (w2_e · act(w13_e · x[t] + b13_e) + b2_e), where e = ids[t, k].

    Args:
        x: [T, H].
        w13: [E, 2I, H] with the gate rows first, or [E, I, H] for an activation with no gate.
        w2: [E, H, I]. Either weight may have any strides, or be quantised.
        weights: [T, K], in any float type.
        ids: [T, K], in any integer type; -1 adds nothing.
        activation: An `Activation`, or its kind.
        b13: [E, 2I] or [E, I], in any float type.
        b2: [E, H].
        expert_map: Global id to local id, or -1 for elsewhere. `ids` are then global, and the weights local.
    """
    checks.check_floats("x", x, "[T, H]", (None, None))
    x = checks.autocast(x)
    tokens, hidden = x.shape
    activation = as_activation(activation)
    down = _as_operand("w2", w2, "[E, H, I]", (None, hidden, None), x)
    num_experts, _, width = shape_of(down)
    legend = "[E, 2I, H]" if activation.gated else "[E, I, H]"
    up = _as_operand("w13", w13, legend, (num_experts, activation.projections * width, hidden), x)
    b13 = _as_bias("b13", b13, "[E, 2I]" if activation.gated else "[E, I]", up, x)
    b2 = _as_bias("b2", b2, "[E, H]", down, x)
    ids = checks.as_ids("ids", ids, "[T, K]", (tokens, None), x)
    weights = checks.as_wide_floats("weights", weights, "[T, K]", ids.shape, x)
    if expert_map is not None:
        expert_map = checks.as_indices("expert_map", expert_map, "[global E]", (None,), x)

    differentiable = (x, up.data, down.data, weights, b13, b2)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in differentiable)
    experts = ExpertWeights(up, down, b13, b2, activation)
    return apply_experts(x, experts, weights, ids, expert_map, training, checks.device_name(device))


def _as_operand(name: str, weight: Tensor | QuantizedWeight, legend: str, sizes: checks.Sizes, x: Tensor) -> Weight:
    if isinstance(weight, QuantizedWeight):
        operand = weight.operand()
        checks.check_shape(name, shape_of(operand), legend, sizes)
        checks.check_tensor(name, operand.data, legend, (None, None, None), x)
        if torch.is_grad_enabled() and operand.scale is not None:
            # Codes and scales are frozen, even if they came from parameters.
            return Weight(operand.format, operand.data.detach(), operand.scale.detach(), *operand[3:])
        return operand
    if isinstance(weight, Tensor) and weight.element_size() == 1:
        raise TypeError(f"{name} is {weight.dtype}; give codes their scales in an Fp8Weight, Int4Weight or Mxfp4Weight")
    checks.check_floats(name, weight, legend, sizes, x)
    weight = checks.autocast(weight)
    if weight.dtype != x.dtype:
        raise TypeError(f"{name} is {weight.dtype}, but the input is {x.dtype}; cast one to the other, or use autocast")
    return Weight("dense", weight)


def _as_bias(name: str, bias: Tensor | None, legend: str, weight: Weight, x: Tensor) -> Tensor | None:
    if bias is None:
        return None
    checks.check_floats(name, bias, legend, shape_of(weight)[:2], x)
    return bias.float() if bias.dtype == torch.float64 and x.dtype != torch.float64 else bias
