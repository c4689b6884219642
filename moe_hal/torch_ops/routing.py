"""The `route`, `pack_routes` and `aux_loss` ops."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.contract import RouteOptions
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.memory import empty
from moe_hal.backend.ranges import check_ids
from moe_hal.options import Groups
from moe_hal.reference import formulas
from moe_hal.torch_ops.library import define, differentiate


def _route_outputs(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return empty(shape, formulas.sum_dtype(logits.dtype), logits.device), empty(shape, torch.int32, logits.device)


def _run_route(
    kernels: Dispatcher,
    results: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    score: str,
    renormalize: bool,
    scale: float,
    groups: list[int],
    *tensors: Tensor | None,
) -> None:
    options = RouteOptions(score, renormalize, scale, Groups(*groups) if groups else None, *tensors)
    kernels.fused_route(logits, options, *results)


def _save_route(ctx: Any, results: tuple[Tensor, Tensor], logits: Tensor, top_k: int, *options: Any) -> None:
    ctx.score, ctx.renormalize, ctx.scale = options[:3]
    ctx.save_for_backward(logits, results[1])


def _route_backward(ctx: Any, grad: Tensor, _: Tensor) -> dict[str, Tensor]:
    logits, ids = ctx.saved_tensors
    chosen = ids >= 0
    grad = torch.where(chosen, grad * ctx.scale, 0)
    if ctx.renormalize:
        picked = formulas.pick(formulas.scores(logits, ctx.score), ids)
        total = picked.sum(1, keepdim=True) + formulas.RENORMALIZE_EPSILON
        grad = (grad - (grad * (picked / total)).sum(1, keepdim=True)) / total
    # Replay may name an expert twice. Summing those here keeps float atomics out of the scatter.
    grad = torch.where(ids[:, :, None] == ids[:, None, :], grad[:, None, :], 0).sum(2)
    # Id -1 lands in a spare first column.
    grad_scores = grad.new_zeros(logits.shape[0], logits.shape[1] + 1).scatter(1, ids.long() + 1, grad)[:, 1:]
    grad_logits = formulas.scores_grad(logits, grad_scores, ctx.score)
    # A padding row may hold anything, NaN included.
    return {"logits": torch.where(chosen.any(1, keepdim=True), grad_logits, 0).to(logits.dtype)}


route = define(
    "route(Tensor logits, int top_k, str score, bool renormalize, float scale, int[] groups, Tensor? choice_bias, "
    "Tensor? mask, Tensor? replay, str device) -> (Tensor, Tensor)",
    _route_outputs,
    _run_route,
)
differentiate(route, _save_route, _route_backward)


def _packed_output(ids: Tensor, num_experts: int, dtype: torch.dtype) -> Tensor:
    return empty(ids.shape, dtype, ids.device)


def _run_pack(kernels: Dispatcher, out: Tensor, ids: Tensor, num_experts: int, dtype: torch.dtype) -> None:
    check_ids(ids, num_experts)
    # Some builds of torch compile device assertions out. There a bad id must stay bad, not wrap into a good one.
    out.copy_(torch.where((ids >= -1) & (ids < num_experts), ids, -2))


# An op, so that compiled code keeps the check.
pack_routes = define(
    "pack_routes(Tensor ids, SymInt num_experts, ScalarType dtype, str device) -> Tensor", _packed_output, _run_pack
)


def _aux_loss_output(probs: Tensor, *_: object) -> Tensor:
    return empty((), formulas.sum_dtype(probs.dtype), probs.device)


def _run_aux_loss(kernels: Dispatcher, out: Tensor, probs: Tensor, counts: Tensor, factor: float) -> None:
    kernels.aux_loss(probs, counts, factor, out)


def _save_aux_loss(ctx: Any, out: Tensor, probs: Tensor, counts: Tensor, factor: float) -> None:
    ctx.tokens, ctx.dtype, ctx.factor = probs.shape[0], probs.dtype, factor
    ctx.save_for_backward(counts)


def _aux_loss_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    (counts,) = ctx.saved_tensors
    return {"probs": (grad * ctx.factor * counts.to(grad.dtype)).to(ctx.dtype).expand(ctx.tokens, -1)}


aux_loss = define(
    "aux_loss(Tensor probs, Tensor counts, float factor, str device) -> Tensor", _aux_loss_output, _run_aux_loss
)
differentiate(aux_loss, _save_aux_loss, _aux_loss_backward)
