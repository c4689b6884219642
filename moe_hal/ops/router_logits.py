"""The router's linear map: one run of the backend's GEMM, because the bits of torch's `linear` change with the batch.

It is an op of its own so that it has no offsets, which would cost a GPU a launch to fill and another to check.
"""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.grouped_gemm import GROUPED_GEMM
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, OneRun, Output, View
from moe_hal.ops.weight_arguments import is_transposed
from moe_hal.ops.weight_grad import weight_grad
from moe_hal.reference.formulas import sum_dtype
from moe_hal.storage import check_storage
from moe_hal.weights.operand import Weight


def router_logits(rows: Tensor, weight: Tensor, *, device: Device = None) -> Tensor:
    """`rows` [T, H] times the transpose of `weight` [E, H], with the sums left in fp32 or wider."""
    if torch._C._is_any_autocast_enabled():
        rows, weight = checks.autocast("rows", rows), checks.autocast("weight", weight)
    logits: Tensor = ROUTER_LOGITS(rows, weight, "" if device is None else checks.device_name(device))
    return logits


def _validate(rows: Tensor, weight: Tensor, device: str) -> Call:
    checks.check_floats("rows", rows, "[T, H]", (None, None))
    tokens, depth = rows.shape
    checks.check_fits_int32("rows", tokens, "rows")
    checks.check_floats("weight", weight, "[E, H]", (None, depth), rows, same_type=True)
    check_storage("weight", weight)
    stacked: Any = View(weight, itemgetter(None))
    out = Output((tokens, weight.shape[0]), sum_dtype(rows.dtype))
    return Call(
        "grouped_gemm", (rows, Weight("dense", stacked), OneRun(tokens, for_router=True), None, False, out), (out,)
    )


def _save(given: Values, out: Tensor) -> dict[str, Any]:
    return {"rows": given.rows if "weight" in given.wanted else None, "weight": given.weight}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    grad, device = grad.to(kept.weight.dtype), kept.device
    offsets = torch.full((1,), grad.shape[0], dtype=torch.int32, device=grad.device)
    found = {}
    if "rows" in kept.wanted:
        weight = kept.weight, None, None, "dense", (0, 0, 1)
        found["rows"] = GROUPED_GEMM(grad, offsets, None, True, False, *weight, device, False)
    if "weight" in kept.wanted:
        found["weight"] = weight_grad(grad, kept.rows, offsets, device, transposed=is_transposed(kept.weight))[0]
    return found


ROUTER_LOGITS = Op(
    "router_logits(Tensor rows, Tensor weight, str device) -> Tensor",
    _validate,
    flops=lambda rows, weight, *_, out_shape: 2 * rows[0] * rows[1] * weight[0],
)
ROUTER_LOGITS.differentiate(_save, _backward)
