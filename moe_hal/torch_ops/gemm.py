"""The grouped GEMM and its weight gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.memory import empty
from moe_hal.reference.formulas import sum_dtype
from moe_hal.torch_ops.library import define, differentiate, flatten, unflatten, weight_schema
from moe_hal.weights.operand import Weight


def multiply(
    rows: Tensor,
    weight: Weight,
    offsets: Tensor,
    device: str,
    *,
    bias: Tensor | None = None,
    untransposed: bool = False,
    wide: bool = False,
) -> Tensor:
    """rows · Wᵀ + bias, or rows · W if `untransposed`. With `wide`, the fp32 sums are not rounded."""
    result: Tensor = grouped_gemm(rows, offsets, bias, untransposed, wide, *flatten(weight), device)
    return result


def weight_grad(grad: Tensor, rows: Tensor, offsets: Tensor, device: str, *, transposed: bool) -> Tensor:
    """The [E, out, in] gradient, laid out as the weight is, so that autograd need not copy it."""
    left, right = (rows, grad) if transposed else (grad, rows)
    result: Tensor = grouped_weight_grad(left, right, offsets, False, device)
    return result.mT if transposed else result


def sum_runs(rows: Tensor, weights: Tensor | None, offsets: Tensor, device: str, *, wide: bool) -> Tensor:
    """The weighted sum of each run of rows: a weight gradient with one row, and so in a fixed order."""
    column = rows.new_ones(rows.shape[0], 1) if weights is None else weights.to(rows.dtype)[:, None]
    result: Tensor = grouped_weight_grad(column, rows, offsets, wide, device).squeeze(1)
    return result


def is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def _result_dtype(rows: Tensor, wide: bool) -> torch.dtype:
    return sum_dtype(rows.dtype) if wide else rows.dtype


def _gemm_output(rows: Tensor, offsets: Tensor, bias: object, untransposed: bool, wide: bool, *weight: Any) -> Tensor:
    columns = unflatten(*weight).shape[2 if untransposed else 1]
    return empty((rows.shape[0], columns), _result_dtype(rows, wide), rows.device)


def _run_gemm(
    kernels: Dispatcher,
    out: Tensor,
    rows: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    untransposed: bool,
    wide: bool,
    *weight: Any,
) -> None:
    kernels.grouped_gemm(rows, unflatten(*weight), offsets, bias, untransposed, out)


def _save_gemm(
    ctx: Any, out: Tensor, rows: Tensor, offsets: Tensor, bias: object, untransposed: bool, wide: bool, *weight: Any
) -> None:
    ctx.dtype, ctx.untransposed, ctx.layout = rows.dtype, untransposed, weight[3:]
    ctx.save_for_backward(rows if "weight" in ctx.wanted else None, offsets, *weight[:3])


def _gemm_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    rows, offsets, *tensors = ctx.saved_tensors
    weight = unflatten(*tensors, *ctx.layout)
    grad = grad.to(ctx.dtype)
    found = {}
    if "rows" in ctx.wanted:
        found["rows"] = multiply(grad, weight, offsets, ctx.device, untransposed=not ctx.untransposed)
    if "weight" in ctx.wanted:
        left, right = (rows, grad) if ctx.untransposed else (grad, rows)
        found["weight"] = weight_grad(left, right, offsets, ctx.device, transposed=is_transposed(weight.data))
    if "bias" in ctx.wanted:
        found["bias"] = sum_runs(grad, None, offsets, ctx.device, wide=True)
    return found


grouped_gemm = define(
    "grouped_gemm(Tensor rows, Tensor offsets, Tensor? bias, bool untransposed, bool wide, "
    f"{weight_schema('weight')}, str device) -> Tensor",
    _gemm_output,
    _run_gemm,
)
differentiate(grouped_gemm, _save_gemm, _gemm_backward)


def _weight_grad_output(grad: Tensor, rows: Tensor, offsets: Tensor, wide: bool) -> Tensor:
    return empty((offsets.shape[0], grad.shape[1], rows.shape[1]), _result_dtype(rows, wide), rows.device)


def _run_weight_grad(kernels: Dispatcher, out: Tensor, grad: Tensor, rows: Tensor, offsets: Tensor, wide: bool) -> None:
    kernels.grouped_weight_grad(grad, rows, offsets, out)


grouped_weight_grad = define(
    "grouped_weight_grad(Tensor grad, Tensor rows, Tensor offsets, bool wide, str device) -> Tensor",
    _weight_grad_output,
    _run_weight_grad,
)
