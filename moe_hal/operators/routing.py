"""Choosing each token's experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.operators import checks
from moe_hal.options import SCORES, Groups
from moe_hal.torch_ops import routing as ops


class Routing(NamedTuple):
    """Each token's choices, best first: fp32 `weights` and int32 `ids`, both [T, K]."""

    weights: Tensor
    ids: Tensor


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: Groups | None = None,
    ids: Tensor | None = None,
    mask: Tensor | None = None,
    balanced: bool = False,
    device: Device = None,
) -> Routing:
    """Chooses the `top_k` experts with the highest score + bias. The lower id wins a tie, and NaN ranks highest.

    Args:
        logits: [T, E].
        score: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`, computed in fp32.
        renormalize: Divide each token's weights by their sum.
        bias: [E]. It steers the choice, and is no part of the weights.
        scale: Multiplies the weights last.
        groups: Choose only within the best groups of experts.
        ids: [T, K] recorded choices to replay with today's scores. A row that is all -1 is routed afresh.
        mask: [T], false for padding, which gets ids -1 and weights 0.
        balanced: For benchmarks: route r goes to expert r mod E.
    """
    checks.check_floats("logits", logits, "[T, E]", (None, None))
    tokens, num_experts = logits.shape
    top_k = check_routing(num_experts, top_k, score, groups)
    checks.check_factor("scale", scale)
    checks.check_fits_int32("logits", tokens * top_k, "routes")
    if bias is not None:
        bias = checks.as_wide_floats("bias", bias, "[E]", (num_experts,), logits).detach()
    if mask is not None:
        mask = checks.as_mask(mask, tokens, logits)
    if ids is not None:
        if balanced:
            raise ValueError("ids and balanced=True both set the experts; pass only one")
        ids = checks.as_ids("ids", ids, "[T, K]", (tokens, top_k), logits)
    elif balanced:
        ids = torch.arange(tokens * top_k, device=logits.device).view(tokens, top_k) % num_experts
    limits = [] if groups is None else [groups.count, groups.keep, groups.best]
    return Routing(
        *ops.route(logits, top_k, score, renormalize, scale, limits, bias, mask, ids, checks.device_name(device))
    )


def check_score(score: str) -> None:
    if score not in SCORES:
        raise ValueError(f"score must be one of {SCORES}, but is {score!r}")


def check_routing(num_experts: int, top_k: int, score: str, groups: Groups | None) -> int:
    """Returns `top_k` as a Python int."""
    top_k = checks.check_count("top_k", top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts; lower it")
    checks.check_count("the number of experts", num_experts)
    check_score(score)
    if groups is not None:
        _check_groups(num_experts, top_k, groups)
    return top_k


def _check_groups(num_experts: int, top_k: int, groups: Groups) -> None:
    if not isinstance(groups, Groups):
        raise TypeError(f"groups must be a moe_hal.Groups(count, keep), but is {type(groups).__name__}")
    if num_experts % groups.count:
        raise ValueError(f"groups.count must divide the {num_experts} experts, but is {groups.count}")
    size = num_experts // groups.count
    if groups.best > size:
        raise ValueError(f"groups.best is {groups.best}, but a group has only {size} experts; lower it")
    if top_k > groups.keep * size:
        raise ValueError(f"top_k is {top_k}, but the kept groups hold {groups.keep * size} experts; raise groups.keep")
