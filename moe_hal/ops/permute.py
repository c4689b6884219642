"""Moving tokens into their experts' order."""

from typing import NamedTuple

from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.combine import COMBINE
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output
from moe_hal.ops.sort_routes import sorted_routes, trimmed_map, whole_map


class Permuted(NamedTuple):
    """A row for each route, by rising expert.

    Attributes:
        rows: [N, H], zero after the last kept route.
        offsets: int32 [E], where each expert's rows end.
        slots: int32 [T, K], each route's row, or -1.
    """

    rows: Tensor
    offsets: Tensor
    slots: Tensor


def permute(
    x: Tensor, ids: Tensor, num_experts: int, *, expert_map: Tensor | None = None, device: Device = None
) -> Permuted:
    """Copies each token's row once for each of its routes, in `align`'s order but with no padding.

    Args:
        x: [T, H].
        ids: [T, K], in any integer type; -1 means no expert.
        expert_map: Global id to local id, or -1 for elsewhere. Offsets then go by local id, so pass on the first
            as many as there are local experts.
    """
    num_experts = checks.check_count("num_experts", num_experts)
    return Permuted(*PERMUTE(x, ids, trimmed_map(expert_map, num_experts), num_experts, checks.device_name(device)))


def _validate(x: Tensor, ids: Tensor, expert_map: Tensor | None, num_experts: int, device: str) -> Call:
    checks.check_floats("x", x, "[T, H]", (None, None))
    chosen = checks.as_ids("ids", ids, "[T, K]", (x.shape[0], None), x)
    num_experts = checks.check_count("num_experts", num_experts)
    routes, rows = sorted_routes(ids, num_experts), Output((ids.numel(), x.shape[1]), x.dtype)
    arguments = x, chosen, whole_map(expert_map, num_experts, x), routes, rows
    return Call("fused_permute", arguments, (rows, routes.offsets, routes.slots))


PERMUTE = Op(
    "permute(Tensor x, Tensor ids, Tensor? expert_map, SymInt num_experts, str device) -> (Tensor, Tensor, Tensor)",
    _validate,
)
PERMUTE.differentiate(
    lambda given, rows, offsets, slots: {"slots": slots},
    lambda kept, grad: {"x": COMBINE(grad, kept.slots, None, kept.device)},
)
