"""Sorting routes by expert, and moving rows into that order and back."""

from typing import NamedTuple

from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.operators import checks
from moe_hal.torch_ops import layout as ops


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


def align(
    ids: Tensor, num_experts: int, block_size: int, *, expert_map: Tensor | None = None, device: Device = None
) -> Alignment:
    """Sorts routes by expert, and pads each expert's run to whole blocks.

    Args:
        ids: [T, K], in any integer type; -1 means no expert.
        expert_map: Global id to local id, or -1 for elsewhere. It is applied first, so the result is in local ids.
    """
    ids = checks.as_ids("ids", ids, "[T, K]", (None, None))
    num_experts = checks.check_count("num_experts", num_experts)
    expert_map = _as_expert_map(expert_map, num_experts, ids)
    block_size = checks.check_count("block_size", block_size)
    capacity = ops.aligned_blocks(ids.numel(), min(num_experts, ids.numel()), block_size) * block_size
    checks.check_fits_int32("block_size", capacity, "padded routes")
    return Alignment(*ops.align(ids, expert_map, num_experts, block_size, checks.device_name(device)))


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
    checks.check_floats("x", x, "[T, H]", (None, None))
    ids = checks.as_ids("ids", ids, "[T, K]", (x.shape[0], None), x)
    num_experts = checks.check_count("num_experts", num_experts)
    expert_map = _as_expert_map(expert_map, num_experts, x)
    return Permuted(*ops.permute(x, ids, expert_map, num_experts, checks.device_name(device)))


def combine(rows: Tensor, slots: Tensor, weights: Tensor | None = None, *, device: Device = None) -> Tensor:
    """Gives y[t] = Σ_k weights[t, k] · rows[slots[t, k]], summed in fp32 and rounded once.

    Args:
        rows: [N, H].
        slots: [T, K]; -1 adds nothing.
        weights: [T, K], in any float type. Left out, they are 1.
    """
    checks.check_floats("rows", rows, "[N, H]", (None, None))
    checks.check_fits_int32("rows", rows.shape[0], "rows")
    slots = checks.as_indices("slots", slots, "[T, K]", (None, None), rows)
    if weights is not None:
        weights = checks.as_wide_floats("weights", weights, "[T, K]", slots.shape, rows)
    result: Tensor = ops.combine(rows, slots, weights, checks.device_name(device))
    return result


def _as_expert_map(expert_map: Tensor | None, num_experts: int, beside: Tensor) -> Tensor | None:
    if expert_map is None:
        return None
    expert_map = checks.as_indices("expert_map", expert_map, "[E]", (None,), beside)
    if expert_map.shape[0] < num_experts:
        raise ValueError(f"expert_map needs an entry for each of {num_experts} experts, but has {expert_map.shape[0]}")
    return expert_map[:num_experts]
