"""The grouped GEMM's weight gradient."""

from torch import Tensor

from moe_hal.ops import checks
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output
from moe_hal.reference.formulas import sum_dtype


def weight_grad(grad: Tensor, rows: Tensor, offsets: Tensor, device: str, *, transposed: bool) -> Tensor:
    """The [E, out, in] gradient, laid out as the weight is, so that autograd need not copy it."""
    left, right = (rows, grad) if transposed else (grad, rows)
    result: Tensor = WEIGHT_GRAD(left, right, offsets, False, device)
    return result.mT if transposed else result


def sum_runs(rows: Tensor, weights: Tensor | None, offsets: Tensor, device: str, *, wide: bool) -> Tensor:
    """The weighted sum of each run of rows: a weight gradient with one row, and so in a fixed order."""
    column = rows.new_ones(rows.shape[0], 1) if weights is None else weights.to(rows.dtype)[:, None]
    result: Tensor = WEIGHT_GRAD(column, rows, offsets, wide, device).squeeze(1)
    return result


def _validate(grad: Tensor, rows: Tensor, offsets: Tensor, wide: bool, device: str) -> Call:
    checks.check_floats("grad", grad, "[N, out]", (None, None))
    checks.check_fits_int32("grad", grad.shape[0], "rows")
    checks.check_floats("rows", rows, "[N, in]", (grad.shape[0], None), grad, same_type=True)
    ends = checks.as_indices("offsets", offsets, "[E]", (None,), grad)
    out = Output((offsets.shape[0], grad.shape[1], rows.shape[1]), sum_dtype(rows.dtype) if wide else rows.dtype)
    return Call("grouped_weight_grad", (grad, rows, ends, out), (out,))


WEIGHT_GRAD = Op(
    "grouped_weight_grad(Tensor grad, Tensor rows, Tensor offsets, bool wide, str device) -> Tensor",
    _validate,
    flops=lambda grad, rows, *_, out_shape: 2 * grad[0] * grad[1] * rows[1],
)
