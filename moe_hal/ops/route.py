"""Choosing each token's experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_hal.backend import composed
from moe_hal.backend.contract import RouteOptions
from moe_hal.backend.selection import Device, backend_for
from moe_hal.ops import checks
from moe_hal.ops.counting import count_routes
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, Output
from moe_hal.options import SCORES, Groups
from moe_hal.reference import formulas

RENORMALIZE_MUST_BE_GIVEN = (
    "with top_k=1, renormalize must be given: True makes every routing weight the same, so the router gets no "
    "gradient from the task. Pass renormalize=False to train it, or True for weights trained that way"
)
BIAS_NEEDS_SCORES = "a routing bias is added to scores, so it cannot go with Groups(by='logits'); leave one of them out"


class Routing(NamedTuple):
    """Each token's choices, best first: fp32 `weights` and int32 `ids`, both [T, K]."""

    weights: Tensor
    ids: Tensor


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool | None = None,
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
        renormalize: Divide each token's weights by their sum. It is true if left out, but must be given to train
            with `top_k=1`.
        bias: [E]. It steers the choice, and is no part of the weights.
        scale: Multiplies the weights last.
        groups: Choose only within the best groups of experts.
        ids: [T, K] recorded choices to replay with today's scores. A row that is all -1 is routed afresh.
        mask: [T], false for padding, which gets ids -1 and weights 0.
        balanced: For benchmarks: route r goes to expert r mod E.
    """
    if type(top_k) is not int or type(scale) is not float:
        top_k, scale = checks.check_count("top_k", top_k), checks.check_factor("scale", scale)
    if renormalize is None:
        if top_k == 1 and torch.is_grad_enabled() and getattr(logits, "requires_grad", False):
            raise ValueError(RENORMALIZE_MUST_BE_GIVEN)
        renormalize = True
    if bias is not None and getattr(bias, "requires_grad", False):
        bias = bias.detach()
    if balanced:
        ids = _dealt_out(logits, top_k, ids)
    name = "" if device is None else checks.device_name(device)
    limits: tuple[int, ...] = ()
    if groups is not None:
        limits = _limits(groups)
        if groups.by == "logits":
            if bias is not None:
                raise ValueError(BIAS_NEEDS_SCORES)
            # The fused kernels rank only scores, so they are handed the choice as they would be a recorded one.
            ids, limits = _chosen_by_logits(logits, top_k, limits, ids, name), ()
            logits = _only_at(ids, logits) if score == "softmax" and renormalize else logits
    # A named tuple's own constructor takes twice as long.
    return tuple.__new__(Routing, ROUTE(logits, top_k, score, renormalize, scale, limits, bias, mask, ids, name))


def check_score(score: str) -> None:
    checks.check_choice("score", score, SCORES)


def check_routing(num_experts: int, top_k: int, score: str = "softmax", groups: Groups | None = None) -> int:
    """Returns `top_k` as a Python int."""
    top_k = checks.check_count("top_k", top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts; lower it")
    checks.check_count("the number of experts", num_experts)
    check_score(score)
    if groups is not None:
        count, keep, best = _limits(groups)
        if num_experts % count:
            raise ValueError(f"groups.count must divide the {num_experts} experts, but is {count}")
        size = num_experts // count
        if best > size:
            raise ValueError(f"groups.best is {best}, but a group has only {size} experts; lower it")
        if top_k > keep * size:
            raise ValueError(f"top_k is {top_k}, but the kept groups hold {keep * size} experts; raise groups.keep")
    return top_k


def _limits(groups: Groups) -> tuple[int, int, int]:
    if not isinstance(groups, Groups):
        raise TypeError(f"groups must be a moe_hal.Groups(count, keep), but is {type(groups).__name__}")
    return groups.count, groups.keep, groups.best


def _dealt_out(logits: Tensor, top_k: int, ids: Tensor | None) -> Tensor:
    if ids is not None:
        raise ValueError("ids and balanced=True both set the experts; pass only one")
    checks.check_floats("logits", logits, "[T, E]", (None, None))
    tokens, num_experts = logits.shape
    top_k = check_routing(num_experts, top_k)
    return torch.arange(tokens * top_k, device=logits.device).view(tokens, top_k) % num_experts


def _chosen_by_logits(logits: Tensor, top_k: int, limits: Any, replay: Tensor | None, device: str) -> Tensor:
    chosen: Tensor = CHOOSE_EXPERTS(logits.detach() if isinstance(logits, Tensor) else logits, top_k, limits, device)
    if replay is None:
        return chosen
    replay = checks.as_ids("ids", replay, "[T, K]", chosen.shape, logits).value()
    return torch.where((replay != -1).any(1, keepdim=True), replay, chosen)


def _only_at(ids: Tensor, logits: Tensor) -> Tensor:
    """-inf for the other experts. One in a group that lost may be so high that the chosen scores would underflow."""
    num_experts = logits.shape[1]
    chosen = count_routes(ids.clamp(-1, num_experts - 1), num_experts) > 0  # The kernel will name a bad id.
    return torch.where(chosen, logits, -torch.inf)


def _validate_choice(logits: Tensor, top_k: int, limits: Any, device: str) -> Call:
    values, groups = checks.as_wide_floats("logits", logits, "[T, E]", (None, None), logits), Groups(*limits)
    ids = Output((logits.shape[0], check_routing(logits.shape[1], top_k, groups=groups)), torch.int32)
    return Call(_choose, (values, groups, device, ids), (ids,))


def _choose(logits: Tensor, groups: Groups, device: str, ids: Tensor) -> None:
    if len(logits):
        ids.copy_(composed.choose_experts(backend_for(device, logits.device).dispatcher, logits, groups, ids.shape[1]))


def _validate(logits: Tensor, top_k: int, score: str, renormalize: bool, scale: float, limits: Any, *rest: Any) -> Call:
    checks.check_floats("logits", logits, "[T, E]", (None, None))
    (tokens, num_experts), (bias, mask, ids, _) = logits.shape, rest
    groups = Groups(*limits) if limits else None
    shape = tokens, check_routing(num_experts, top_k, score, groups)
    checks.check_fits_int32("logits", tokens * shape[1], "routes")
    if renormalize not in (False, True):
        raise TypeError(f"renormalize must be True or False, but is {renormalize!r}")
    bias = None if bias is None else checks.as_wide_floats("bias", bias, "[E]", (num_experts,), logits)
    mask = None if mask is None else checks.as_mask(mask, tokens, logits)
    ids = None if ids is None else checks.as_ids("ids", ids, "[T, K]", shape, logits)
    outputs = Output(shape, formulas.sum_dtype(logits.dtype)), Output(shape, torch.int32)
    options = RouteOptions._make((score, bool(renormalize), scale, groups, bias, mask, ids))
    return Call("fused_route", (logits, options, *outputs), outputs)


def _save(given: Values, weights: Tensor, ids: Tensor) -> dict[str, Any]:
    return vars(given) | {"ids": ids, "choice_bias": None, "mask": None, "replay": None}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    logits, ids = kept.logits, kept.ids
    chosen = ids >= 0
    grad = torch.where(chosen, grad * kept.scale, 0)
    if kept.renormalize:
        picked = formulas.pick(formulas.scores(logits, kept.score), ids)
        total = picked.sum(1, keepdim=True) + formulas.RENORMALIZE_EPSILON
        grad = (grad - (grad * (picked / total)).sum(1, keepdim=True)) / total
    # Replay may name an expert twice. Summing those here keeps float atomics out of the scatter.
    grad = torch.where(ids[:, :, None] == ids[:, None, :], grad[:, None, :], 0).sum(2)
    # Id -1 lands in a spare first column.
    grad_scores = grad.new_zeros(logits.shape[0], logits.shape[1] + 1).scatter(1, ids.long() + 1, grad)[:, 1:]
    grad_logits = formulas.scores_grad(logits, grad_scores, kept.score)
    # A padding row may hold anything, NaN included.
    return {"logits": torch.where(chosen.any(1, keepdim=True), grad_logits, 0).to(logits.dtype)}


ROUTE = Op(
    "route(Tensor logits, int top_k, str score, bool renormalize, float scale, int[]? groups, Tensor? choice_bias, "
    "Tensor? mask, Tensor? replay, str device) -> (Tensor, Tensor)",
    _validate,
)
ROUTE.differentiate(_save, _backward)

# The ids of the highest logits within the best groups, found with the backend's `select_topk`.
CHOOSE_EXPERTS = Op("choose_experts(Tensor logits, int top_k, int[] groups, str device) -> Tensor", _validate_choice)
