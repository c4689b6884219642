"""Copying each route's token."""

from torch import Tensor

from moe_hal.ops import checks
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output


def gather_values(values: Tensor, places: Tensor, device: str) -> Tensor:
    """values.flatten()[places], and 0 for a place outside it."""
    result: Tensor = GATHER_ROWS(values.reshape(-1, 1), places.flatten(), 1, device).view(places.shape)
    return result


def _validate(x: Tensor, routes: Tensor, top_k: int, device: str) -> Call:
    checks.check_floats("x", x, "[T, H]", (None, None))
    order = checks.as_indices("routes", routes, "[N]", (None,), x)
    out = Output((routes.shape[0], x.shape[1]), x.dtype)
    return Call("gather_rows", (x, order, checks.check_count("top_k", top_k, minimum=0), out), (out,))


GATHER_ROWS = Op("gather_rows(Tensor x, Tensor routes, SymInt top_k, str device) -> Tensor", _validate)
