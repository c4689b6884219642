"""Multiplying each expert's rows by its weight."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, Output, View
from moe_hal.ops.weight_arguments import as_bias, as_weight, is_transposed, kept_weight, weight_arguments, weight_schema
from moe_hal.ops.weight_grad import sum_runs, weight_grad
from moe_hal.reference.formulas import sum_dtype
from moe_hal.storage import check_storage
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.operand import Weight


def grouped_gemm(
    rows: Tensor,
    weight: Tensor | QuantizedWeight,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quantize_activations: bool = False,
    device: Device = None,
) -> Tensor:
    """Multiplies each expert's run of rows by its weight, as `linear` would. Rows after the last run give zeros.

    Args:
        rows: [N, in].
        weight: [E, out, in] with any strides, or a quantised weight. With one offset, [out, in] will do.
        offsets: [E], where each expert's rows end.
        bias: [E, out], in any float type.
        out_dtype: `torch.float32` to get the sums unrounded. Left out, the result has the type of `rows`.
        quantize_activations: Lets the backend round `rows` to 8 bits if the weight is quantised. Backward never does.
    """
    if torch._C._is_any_autocast_enabled():
        rows = checks.autocast("rows", rows)
    wide = out_dtype is not None and out_dtype != getattr(rows, "dtype", out_dtype)
    if wide and (out_dtype != torch.float32 or rows.dtype == torch.float64):
        raise TypeError(f"out_dtype must be {rows.dtype}, like rows, or float32 for 16-bit rows, but is {out_dtype}")
    name = "" if device is None else checks.device_name(device)
    rounding = quantize_activations is not False and checks.check_flag("quantize_activations", quantize_activations)
    result: Tensor = GROUPED_GEMM(rows, offsets, bias, False, wide, *weight_arguments("weight", weight), name, rounding)
    return result


def _validate(rows: Tensor, offsets: Tensor, bias: Tensor | None, untransposed: bool, wide: bool, *rest: Any) -> Call:
    checks.check_floats("rows", rows, "[N, in]", (None, None))
    count, depth = rows.shape
    checks.check_fits_int32("rows", count, "rows")
    sizes = (None, depth, None) if untransposed else (None, None, depth)
    data, *others = rest[:5]
    lone = others[2] == "dense" and getattr(data, "ndim", 0) == 2 and getattr(offsets, "shape", None) == (1,)
    if lone:
        check_storage("weight", data)
    rounding = rest[6] and not untransposed
    weight = as_weight("weight", (data[None] if lone else data, *others), "[E, out, in]", sizes, rows, rounding)
    experts, columns = weight.shape[0], weight.shape[2 if untransposed else 1]
    ends = checks.as_indices("offsets", offsets, "[E]", (experts,), rows)
    added = as_bias("bias", bias, "[E, out]", (experts, columns), rows)
    out = Output((count, columns), sum_dtype(rows.dtype) if wide else rows.dtype)
    read = Weight._make(("dense", View(data, itemgetter(None)), *weight[2:])) if lone else weight
    return Call("grouped_gemm", (rows, read, ends, added, untransposed, out), (out,))


def _flops(rows: Any, *_: Any, out_shape: Any) -> int:
    return int(2 * rows[0] * rows[1] * out_shape[1])


def _save(given: Values, out: Tensor) -> dict[str, Any]:
    rows = given.rows if "weight" in given.wanted else None
    return vars(given) | {"rows": rows, "bias": None, "dtype": given.rows.dtype}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    grad, offsets, device = grad.to(kept.dtype), kept.offsets, kept.device
    found = {}
    if "rows" in kept.wanted:
        found["rows"] = GROUPED_GEMM(
            grad, offsets, None, not kept.untransposed, False, *kept_weight(kept, "weight"), device, False
        )
    if "weight" in kept.wanted:
        left, right = (kept.rows, grad) if kept.untransposed else (grad, kept.rows)
        stacked = weight_grad(left, right, offsets, device, transposed=is_transposed(kept.weight))
        found["weight"] = stacked[0] if kept.weight.ndim == 2 else stacked
    if "bias" in kept.wanted:
        found["bias"] = sum_runs(grad, None, offsets, device, wide=True)
    return found


# rows · Wᵀ + bias, or rows · W if `untransposed`. With `wide`, the fp32 sums are not rounded.
GROUPED_GEMM = Op(
    "grouped_gemm(Tensor rows, Tensor offsets, Tensor? bias, bool untransposed, bool wide, "
    f"{weight_schema('weight')}, str device, bool quantize_activations=False) -> Tensor",
    _validate,
    _flops,
)
GROUPED_GEMM.differentiate(_save, _backward)
