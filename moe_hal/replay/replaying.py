"""Replaying recorded routes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from moe_hal.operators import checks
from moe_hal.operators.packing import pack_routes
from moe_hal.replay.backward import in_backward
from moe_hal.replay.discovery import find_sites
from moe_hal.replay.installing import installed
from moe_hal.replay.sites import Site


@contextmanager
def replay_routes(model: nn.Module, routes: Tensor, *, mask: Tensor | None = None) -> Iterator[None]:
    """Makes every forward of `model` inside the block use the experts in `routes`.

    The weights come from today's scores, so the routers keep their gradients. Backward may follow inside the block or
    after it: either way, what checkpointing recomputes is replayed too.

    Args:
        routes: [tokens, layers, K] or [B, S, layers, K], in any integer type and on any device. Tokens go as in
            `input_ids.flatten()`. A token whose K ids are all -1 is routed afresh.
        mask: In the shape of `input_ids`. If given, `routes` has rows only for the tokens where it is true, and the
            others are routed afresh.
    """
    sites = find_sites(model)
    packed = _checked(routes, sites)
    if mask is not None:
        packed = _spread(packed, mask)
    # Separate copies, so that compiled code sees inputs of one layout that do not overlap.
    by_site = [ids.clone(memory_format=torch.contiguous_format) for ids in packed.unbind(1)]
    with ExitStack() as stack:
        for site, ids in zip(sites, by_site, strict=True):
            stack.enter_context(installed(site, site.prepared(ids), recomputing=in_backward()))
        yield


def _checked(routes: Tensor, sites: list[Site]) -> Tensor:
    if isinstance(routes, Tensor) and routes.ndim == 4:
        routes = routes.flatten(0, 1)
    checks.check_tensor("routes", routes, "[tokens, MoE layers, K]", (None, len(sites), sites[0].top_k))
    return pack_routes(routes, max(site.num_experts for site in sites))


def _spread(routes: Tensor, mask: Tensor) -> Tensor:
    checks.check_tensor("mask", mask, "[B, S]", (None,) * getattr(mask, "ndim", 0))
    present = checks.as_mask(mask.flatten().to(routes.device), mask.numel(), routes)
    if (count := int(present.sum())) != len(routes):
        raise ValueError(f"routes cover {len(routes)} tokens, but mask is true for {count}")
    spread = routes.new_full((len(present), *routes.shape[1:]), -1)
    spread[present] = routes
    return spread
