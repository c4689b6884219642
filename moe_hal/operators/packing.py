"""Storing expert ids in the narrowest type."""

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.operators import checks
from moe_hal.torch_ops import routing as ops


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
    wide = checks.as_ids("ids", ids, "[...]", (None,) * getattr(ids, "ndim", 0))
    limit = torch.iinfo(dtype).max + 1 if num_experts is None else num_experts
    result: Tensor = ops.pack_routes(wide, limit, dtype, checks.device_name(device))
    return result
