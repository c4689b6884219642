"""Storing expert ids in the narrowest type."""

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output
from moe_hal.reference.ranges import check_ids


def route_dtype(num_experts: int | None) -> torch.dtype:
    """The narrowest signed type that holds both `num_experts - 1` and -1; int16 if the count is unknown."""
    if num_experts is None:
        return torch.int16
    checks.check_count("num_experts", num_experts)
    if num_experts <= 2**7:
        return torch.int8
    return torch.int16 if num_experts <= 2**15 else torch.int32


def pack_routes(ids: Tensor, num_experts: int | None, *, device: Device = None) -> Tensor:
    """A copy of `ids`, of any shape and integer type, in `route_dtype(num_experts)`. An id out of range raises."""
    dtype = route_dtype(num_experts)
    limit = torch.iinfo(dtype).max + 1 if num_experts is None else num_experts
    result: Tensor = PACK_ROUTES(ids, limit, dtype, checks.device_name(device))
    return result


def _validate(ids: Tensor, num_experts: int, dtype: torch.dtype, device: str) -> Call:
    wide = checks.as_ids("ids", ids, "[...]", None)
    out = Output(ids.shape, dtype)
    return Call(_pack, (wide, num_experts, out), (out,))


def _pack(ids: Tensor, num_experts: int, out: Tensor) -> None:
    check_ids(ids, num_experts)
    # Some builds of torch compile device assertions out. There a bad id must stay bad, not wrap into a good one.
    out.copy_(torch.where((ids >= -1) & (ids < num_experts), ids, -2))


# An op, so that compiled code keeps the check.
PACK_ROUTES = Op("pack_routes(Tensor ids, SymInt num_experts, ScalarType dtype, str device) -> Tensor", _validate)
