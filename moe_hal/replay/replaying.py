"""Replaying recorded routes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from moe_hal.ops import checks
from moe_hal.ops.drop_routes import pack_marked
from moe_hal.ops.pack_routes import pack_routes
from moe_hal.replay.checkpointing import in_backward
from moe_hal.replay.discovery import MoELayers, check_same_layers, find_layers, transformers_body
from moe_hal.replay.installation import installed
from moe_hal.replay.shapes import checking_batch


@contextmanager
def replay_routes(model: nn.Module, routes: Tensor, *, mask: Tensor | None = None) -> Iterator[None]:
    """Makes every forward of `model` inside the block use the experts in `routes`.

    The weights come from today's scores, so the routers keep their gradients. Backward may follow inside the block or
    after it: either way, what checkpointing recomputes is replayed too.

    Args:
        routes: [tokens, layers, K] or [B, S, layers, K], in any integer type and on any device. Tokens go as in
            `input_ids.flatten()`. A token whose K ids are all -1 is routed afresh. In a layer with a capacity,
            -2 - e is a dropped route to expert e, and no other replayed route is dropped.
        mask: In the shape of `input_ids`. If given, `routes` has rows only for the tokens where it is true, and the
            others are routed afresh.
    """
    layers = find_layers(model)
    packed = _checked(routes, layers)
    if mask is not None:
        packed = _spread(packed, mask)
    # Separate copies, so that compiled code sees inputs of one layout that do not overlap.
    by_layer = [ids.clone(memory_format=torch.contiguous_format) for ids in packed.unbind(-2)]
    with ExitStack() as stack:
        body = transformers_body(model, layers)
        stack.enter_context(checking_batch(model if body is None else body, by_layer[0]))
        for sites, ids in zip(layers.sites.values(), by_layer, strict=True):
            for site in sites:
                stack.enter_context(installed(site, site.prepared(ids), recomputing=in_backward()))
        yield
    check_same_layers(model, layers)


def _checked(routes: Tensor, layers: MoELayers) -> Tensor:
    batched = isinstance(routes, Tensor) and routes.ndim == 4
    sizes = (*(None,) * (1 + batched), len(layers.sites), layers.top_k)
    checks.check_tensor("routes", routes, f"[{'B, S' if batched else 'tokens'}, MoE layers, K]", sizes)
    if not layers.drops:
        return pack_routes(routes, layers.num_experts)
    for ids, sites in zip(routes.unbind(-2), layers.sites.values(), strict=True):
        if not all(site.drops for site in sites):
            pack_routes(ids, layers.num_experts)  # It refuses a mark.
    return pack_marked(routes, layers.num_experts)


def _spread(routes: Tensor, mask: Tensor) -> Tensor:
    checks.check_tensor("mask", mask, "[B, S]", (None,) * getattr(mask, "ndim", 0))
    present = checks.as_mask(mask.flatten().to(routes.device), mask.numel(), routes).value()
    if routes.ndim == 4 and mask.ndim == 2 and 1 not in (*routes.shape[:2], *mask.shape):
        lengths = present.view(mask.shape).sum(1)
        if not ((lengths == 0) | (lengths == routes.shape[1])).all():
            raise ValueError(
                f"routes are for {len(routes)} sequences of {routes.shape[1]} tokens, but the rows of mask have "
                f"{lengths.tolist()}; give routes as [B, S, layers, K], or flat"
            )
    routes = routes.flatten(0, -3)
    if (count := int(present.sum())) != len(routes):
        raise ValueError(f"routes cover {len(routes)} tokens, but mask is true for {count}")
    spread = routes.new_full((len(present), *routes.shape[1:]), -1)
    spread[present] = routes
    return spread.view(*mask.shape, *routes.shape[1:]) if mask.ndim == 2 else spread
