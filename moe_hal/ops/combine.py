"""Summing each token's rows."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.gather_rows import GATHER_ROWS
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, Output
from moe_hal.ops.weight_grad import sum_runs
from moe_hal.reference.formulas import widen


def combine(rows: Tensor, slots: Tensor, weights: Tensor | None = None, *, device: Device = None) -> Tensor:
    """Gives y[t] = Σ_k weights[t, k] · rows[slots[t, k]], summed in fp32 and rounded once.

    Args:
        rows: [N, H].
        slots: [T, K]; -1 adds nothing.
        weights: [T, K], in any float type. Left out, they are 1.
    """
    result: Tensor = COMBINE(rows, slots, weights, checks.device_name(device))
    return result


def _validate(rows: Tensor, slots: Tensor, weights: Tensor | None, device: str) -> Call:
    checks.check_floats("rows", rows, "[N, H]", (None, None))
    checks.check_fits_int32("rows", rows.shape[0], "rows")
    places = checks.as_indices("slots", slots, "[T, K]", (None, None), rows)
    factors = None if weights is None else checks.as_wide_floats("weights", weights, "[T, K]", slots.shape, rows)
    out = Output((slots.shape[0], rows.shape[1]), rows.dtype)
    return Call("combine_rows", (rows, places, factors, out), (out,))


def _save(given: Values, out: Tensor) -> dict[str, Any]:
    return vars(given) | {"rows": given.rows if "weights" in given.wanted else None, "count": given.rows.shape[0]}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    slots, device = checks.convert(kept.slots, torch.int32), kept.device
    found = {}
    if "rows" in kept.wanted:
        # Several routes may read one row, so each row sums a run of them. Slot -1 sorts past the last run.
        keys, routes = torch.where(slots < 0, kept.count, slots).flatten().sort(stable=True)
        row_ids = torch.arange(kept.count, dtype=keys.dtype, device=keys.device)
        ends = torch.searchsorted(keys, row_ids, right=True, out_int32=True)
        # Weighted by `combine`, since `sum_runs` would first round the weights to the rows' type.
        tokens = (routes // torch.sym_max(slots.shape[1], 1)).int()[:, None]
        weights = None if kept.weights is None else kept.weights.flatten()[routes][:, None]
        found["rows"] = sum_runs(COMBINE(grad, tokens, weights, device), None, ends, device, wide=False)
    if "weights" in kept.wanted:
        read = GATHER_ROWS(kept.rows, slots.flatten(), 1, device).view(*slots.shape, kept.rows.shape[1])
        found["weights"] = torch.where(slots >= 0, (read * widen(grad)[:, None]).sum(2), 0)
    return found


COMBINE = Op("combine(Tensor rows, Tensor slots, Tensor? weights, str device) -> Tensor", _validate)
COMBINE.differentiate(_save, _backward)
