"""One matrix for all rows, as in a model's dense layers: one run of the backend's GEMM."""

from math import prod
from operator import itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from moe_hal.backend.selection import Device, backend_for
from moe_hal.ops import checks
from moe_hal.ops.grouped_gemm import GROUPED_GEMM
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, OneRun, Output, View
from moe_hal.ops.weight_arguments import as_weight, is_transposed, kept_weight, weight_arguments, weight_schema
from moe_hal.ops.weight_grad import sum_runs, weight_grad
from moe_hal.storage import check_storage
from moe_hal.tracing import constant_when_compiled
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.operand import Weight
from moe_hal.weights.stored import StoredWeight

_as_one_expert = itemgetter(None)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight | StoredWeight,
    bias: Tensor | None = None,
    *,
    quantize_activations: bool = False,
    device: Device = None,
) -> Tensor:
    """Torch's `linear`, on a backend's GEMM.

    Args:
        x: [..., in].
        weight: [out, in] with any strides, or a quantised weight with one expert.
        bias: [out], in any float type.
        quantize_activations: As for `grouped_gemm`.
    """
    if _is_any_autocast_enabled():
        x = checks.autocast("x", x)
    name = "" if device is None else checks.device_name(device)
    rounding = quantize_activations is not False and checks.check_flag("quantize_activations", quantize_activations)
    result: Tensor = LINEAR(x, bias, *weight_arguments("weight", weight), name, rounding)
    return result


def torch_is_faster(weight: Tensor, device: Device = None) -> bool:
    """Whether floats of this type and on this device are better left to torch. Each backend states its own rule."""
    dtype = weight.dtype
    if _is_any_autocast_enabled() and dtype != torch.float64 and checks.autocasting(weight.device.type):
        dtype = torch.get_autocast_dtype(weight.device.type)
    return not _beats_torch("" if device is None else checks.device_name(device), weight.device, dtype)


@constant_when_compiled
def _beats_torch(requested: str, device: torch.device, dtype: torch.dtype) -> bool:
    return device.type != "meta" and dtype in backend_for(requested, device).kernels.beats_torch


def _validate(x: Tensor, bias: Tensor | None, *rest: Any) -> Call:
    checks.check_floats("x", x, "[..., in]", (None,) * max(getattr(x, "ndim", 1), 1))
    *leading, depth = x.shape
    count = prod(leading)
    checks.check_fits_int32("x", count, "rows")
    weight = _as_matrix(rest[:5], x, rest[6])
    columns = weight.shape[1]
    added = None
    if bias is not None:
        checks.check_floats("bias", bias, "[out]", (columns,), x)
        read_as = torch.float32 if bias.dtype == torch.float64 != x.dtype else bias.dtype
        added = checks.Cast("bias", bias, read_as, _as_one_expert)
    rows = checks.Cast("x", x, x.dtype, methodcaller("view", count, depth))
    out = Output((*leading, columns), x.dtype, methodcaller("view", count, columns))
    return Call("grouped_gemm", (rows, weight, OneRun(count), added, False, out), (out,))


def _as_matrix(arguments: Any, x: Tensor, rounding: bool) -> Weight:
    data, _, _, format, _ = arguments
    if format != "dense":
        return as_weight("weight", arguments, "[1, out, in]", (1, None, x.shape[-1]), x, rounding)
    as_weight("weight", arguments, "[out, in]", (None, x.shape[-1]), x, False)
    check_storage("weight", data)
    stacked: Any = View(data, _as_one_expert)
    return Weight(format, stacked)


def _flops(x: Any, *_: Any, out_shape: Any) -> int:
    return int(2 * prod(x) * out_shape[-1])


def _save(given: Values, out: Tensor) -> dict[str, Any]:
    return vars(given) | {"x": given.x if "weight" in given.wanted else None, "bias": None}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    leading, device = grad.shape[:-1], kept.device
    grad = grad.reshape(prod(leading), grad.shape[-1])
    offsets = torch.full((1,), grad.shape[0], dtype=torch.int32, device=grad.device)
    found = {}
    if "x" in kept.wanted:
        rows = GROUPED_GEMM(grad, offsets, None, True, False, *kept_weight(kept, "weight"), device, False)
        found["x"] = rows.view(*leading, rows.shape[1])
    if "weight" in kept.wanted:
        rows = kept.x.reshape(grad.shape[0], kept.x.shape[-1])
        found["weight"] = weight_grad(grad, rows, offsets, device, transposed=is_transposed(kept.weight))[0]
    if "bias" in kept.wanted:
        found["bias"] = sum_runs(grad, None, offsets, device, wide=True)[0]
    return found


LINEAR = Op(
    f"linear(Tensor x, Tensor? bias, {weight_schema('weight')}, str device, bool quantize_activations) -> Tensor",
    _validate,
    _flops,
)
LINEAR.differentiate(_save, _backward)
