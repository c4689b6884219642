"""What each fused kernel must equal, built from a backend's basic kernels. It runs where the fused one is missing."""

import torch
from torch import Tensor

from moe_hal.backend.contract import CompleteKernels, ExpertWeights, RouteOptions
from moe_hal.backend.memory import empty
from moe_hal.options import Activation, Groups
from moe_hal.reference import formulas
from moe_hal.reference.kernels import SortedRoutes
from moe_hal.reference.ranges import check_ids
from moe_hal.weights.lora import Lora, for_runs
from moe_hal.weights.operand import Weight


def fused_route(kernels: CompleteKernels, logits: Tensor, options: RouteOptions, weights: Tensor, ids: Tensor) -> None:
    """Writes the [T, K] `weights` and `ids` of `moe_hal.route`."""
    scores = formulas.scores(logits, options.score)
    choice = scores if options.bias is None else scores + options.bias
    chosen = choose_experts(kernels, choice, options.groups, ids.shape[1])
    if options.replay is not None:
        check_ids(options.replay, logits.shape[1])
        chosen = torch.where((options.replay >= 0).any(1, keepdim=True), options.replay, chosen)
    if options.mask is not None:
        chosen = torch.where(options.mask[:, None], chosen, -1)

    picked = formulas.pick(scores, chosen)
    if options.renormalize:
        picked = picked / (picked.sum(1, keepdim=True) + formulas.RENORMALIZE_EPSILON)
    weights.copy_(torch.where(chosen >= 0, picked * options.scale, 0))
    ids.copy_(chosen)


def choose_experts(kernels: CompleteKernels, choice: Tensor, groups: Groups | None, top_k: int) -> Tensor:
    """The places of each row's `top_k` highest values, within its best groups."""
    if groups is None:
        return _top_places(kernels, choice, top_k)
    allowed = _experts_of_best_groups(kernels, choice, groups)
    return allowed.gather(1, _top_places(kernels, choice.gather(1, allowed), top_k))


def fused_permute(
    kernels: CompleteKernels, x: Tensor, ids: Tensor, expert_map: Tensor | None, routes: SortedRoutes, rows: Tensor
) -> None:
    """Sorts the routes with no padding, and copies each one's token into `rows` [N, H]."""
    kernels.sort_routes(ids, expert_map, 1, routes)
    kernels.gather_rows(x, routes.order, ids.shape[1], rows)


def fused_experts(
    kernels: CompleteKernels,
    x: Tensor,
    experts: ExpertWeights,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
    preactivation: Tensor | None,
) -> None:
    """Writes the [T, H] result of `moe_hal.fused_experts`.

    For backward it also fills `preactivation`, if given, with the first GEMM's result: one row for each route in
    `permute`'s order, then zeros.
    """
    fused_lora_experts(kernels, x, experts, None, None, weights, ids, expert_map, out, preactivation)


def fused_lora_experts(
    kernels: CompleteKernels,
    x: Tensor,
    experts: ExpertWeights,
    lora13: Lora | None,
    lora2: Lora | None,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
    preactivation: Tensor | None,
) -> None:
    """`fused_experts` with an adapter on one weight or both. `preactivation` includes the first one's update.

    A factor may have any float type. It, and the [N, r] rows between an adapter's two products, may be rounded to the
    type of `x`, and never to 8 bits.
    """
    num_experts, projected, _ = experts.w13.shape
    routes = empty_routes(ids, num_experts)
    rows = empty((ids.numel(), x.shape[1]), x.dtype, x.device)
    if preactivation is None:
        preactivation = empty((ids.numel(), projected), x.dtype, x.device)

    kernels.fused_permute(x, ids, expert_map, routes, rows)
    kernels.grouped_gemm(rows, experts.w13, routes.offsets, experts.b13, False, preactivation)
    if lora13 is not None:
        _add_update(kernels, rows, lora13, routes.offsets, preactivation)
    if lora13 is None and lora2 is None:
        hidden = formulas.activate(preactivation, experts.activation).to(x.dtype)
    else:
        hidden = _activate(kernels, preactivation, experts.activation)
    kernels.grouped_gemm(hidden, experts.w2, routes.offsets, experts.b2, False, rows)
    if lora2 is not None:
        _add_update(kernels, hidden, lora2, routes.offsets, rows)
    kernels.combine_rows(rows, routes.slots, weights, out)


def fused_activation_grad(
    kernels: CompleteKernels,
    preactivation: Tensor,
    grad_hidden: Tensor,
    weights: Tensor,
    activation: Activation,
    grad_preactivation: Tensor,
    weighted_hidden: Tensor,
    grad_weights: Tensor,
) -> None:
    """The step between the GEMMs of backward, for y = weights · w2 · hidden.

    `grad_hidden` [N, I] is dy · w2, not yet weighted, and `weights` is [N]. So the routing weights get their gradient
    from a dot product over I, and no [N, H] tensor has to be kept.
    """
    hidden = formulas.activate(preactivation, activation)
    grad_weights.copy_((hidden * grad_hidden).sum(1))
    weighted_hidden.copy_(hidden * weights[:, None])
    grad_preactivation.copy_(formulas.activation_grad(preactivation, grad_hidden * weights[:, None], activation))


def empty_routes(ids: Tensor, num_experts: int) -> SortedRoutes:
    """The outputs for a sort with no padding."""
    order, offsets, slots = (
        empty(shape, torch.int32, ids.device) for shape in ((ids.numel(),), (num_experts,), ids.shape)
    )
    return SortedRoutes(order, offsets, slots)


def _add_update(kernels: CompleteKernels, rows: Tensor, lora: Lora, offsets: Tensor, out: Tensor) -> None:
    """out += scale · rows · aᵀ · bᵀ, for each expert's run."""
    if not (rows.numel() and out.numel() and len(offsets)):
        return
    a, b, offsets = for_runs(Lora(lora.a.detach(), lora.b.detach()), offsets, len(rows), rows.dtype)
    reduced = empty((len(rows), a.shape[1]), formulas.sum_dtype(rows.dtype), rows.device)
    update = empty(out.shape, out.dtype, out.device)
    kernels.grouped_gemm(rows, Weight("dense", a), offsets, None, False, reduced)
    kernels.grouped_gemm((reduced * lora.scale).to(rows.dtype), Weight("dense", b), offsets, None, False, update)
    out += update


def _activate(kernels: CompleteKernels, preactivation: Tensor, activation: Activation) -> Tensor:
    """The hidden rows from backward's kernel. That is one launch, and torch's formulas are not batch-invariant."""
    (count, projected), dtype, device = preactivation.shape, preactivation.dtype, preactivation.device
    hidden = empty((count, projected // activation.projections), dtype, device)
    ones = torch.ones(count, dtype=formulas.sum_dtype(dtype), device=device)
    unused = empty(preactivation.shape, dtype, device), empty(ones.shape, ones.dtype, device)
    any_grad = preactivation[:, : hidden.shape[1]]
    kernels.fused_activation_grad(preactivation, any_grad, ones, activation, unused[0], hidden, unused[1])
    return hidden


def _top_places(kernels: CompleteKernels, values: Tensor, count: int) -> Tensor:
    places = empty((len(values), count), torch.int32, values.device)
    kernels.select_topk(values, places)
    return places.long()


def _experts_of_best_groups(kernels: CompleteKernels, choice: Tensor, groups: Groups) -> Tensor:
    """Each token's allowed experts, in rising order. Masking the others would not do: no value loses to -inf."""
    tokens, num_experts = choice.shape
    size = num_experts // groups.count
    runs = choice.reshape(tokens * groups.count, size)
    group_scores = runs.gather(1, _top_places(kernels, runs, groups.best)).sum(1).view(tokens, groups.count)
    kept = _top_places(kernels, group_scores, groups.keep).sort(1).values
    return (kept[:, :, None] * size + torch.arange(size, device=choice.device)).flatten(1)
