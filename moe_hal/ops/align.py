"""Sorting routes into blocks that each belong to one expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output
from moe_hal.ops.sort_routes import sorted_routes, trimmed_map, whole_map


class Alignment(NamedTuple):
    """Routes in blocks that each belong to one expert. All int32.

    Attributes:
        sorted_token_ids: Routes by rising expert, in rising order within each. Padding has the value N.
        expert_ids: Each block's expert, or -1 past the used length.
        num_tokens_post_padded: [1], the used length.
    """

    sorted_token_ids: Tensor
    expert_ids: Tensor
    num_tokens_post_padded: Tensor


def align(
    ids: Tensor, num_experts: int, block_size: int, *, expert_map: Tensor | None = None, device: Device = None
) -> Alignment:
    """Sorts routes by expert, and pads each expert's run to whole blocks.

    Args:
        ids: [T, K], in any integer type; -1 means no expert.
        expert_map: Global id to local id, or -1 for elsewhere. It is applied first, so the result is in local ids.
    """
    num_experts, block_size = (
        checks.check_count("num_experts", num_experts),
        checks.check_count("block_size", block_size),
    )
    expert_map = trimmed_map(expert_map, num_experts)
    return Alignment(*ALIGN(ids, expert_map, num_experts, block_size, checks.device_name(device)))


def aligned_blocks(num_routes: int, busy_experts: int, block_size: int) -> int:
    """How many blocks the routes can need, when each expert that has any pads its last block."""
    return (num_routes + (busy_experts + 1) * (block_size - 1)) // block_size


def _validate(ids: Tensor, expert_map: Tensor | None, num_experts: int, block_size: int, device: str) -> Call:
    chosen = checks.as_ids("ids", ids, "[T, K]", (None, None))
    num_experts = checks.check_count("num_experts", num_experts)
    mapping = whole_map(expert_map, num_experts, ids)
    block_size = checks.check_count("block_size", block_size)
    blocks = aligned_blocks(ids.numel(), torch.sym_min(num_experts, ids.numel()), block_size)
    checks.check_fits_int32("block_size", blocks * block_size, "padded routes")
    order, block_experts, length = (Output((size,), torch.int32) for size in (blocks * block_size, blocks, 1))
    routes = sorted_routes(ids, num_experts)._replace(order=order, block_experts=block_experts, length=length)
    return Call("sort_routes", (chosen, mapping, block_size, routes), (order, block_experts, length))


ALIGN = Op(
    "align(Tensor ids, Tensor? expert_map, SymInt num_experts, int block_size, str device) -> (Tensor, Tensor, Tensor)",
    _validate,
)
