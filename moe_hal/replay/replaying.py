"""Replaying recorded routes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from moe_hal.operators import checks
from moe_hal.operators.packing import pack_routes
from moe_hal.replay.backward import enter_in_backward, next_node_number
from moe_hal.replay.discovery import find_sites
from moe_hal.replay.sites import LayerSite, Site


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

    replaying, afresh = partial(_installed, sites, by_site), partial(_installed, sites, [None] * len(sites))
    first_node = 0

    # A model that is compiled whole needs neither hook: its graph keeps the routes for its own recomputation.
    def before_forward(*_: object) -> None:
        nonlocal first_node
        if not torch.compiler.is_compiling():
            first_node = next_node_number()

    def after_forward(_: nn.Module, __: object, outputs: object) -> None:
        if not torch.compiler.is_compiling():
            enter_in_backward(outputs, range(first_node, next_node_number()), replaying, afresh)

    with replaying(), model.register_forward_pre_hook(before_forward), model.register_forward_hook(after_forward):
        yield


@contextmanager
def _installed(sites: list[Site], by_site: Sequence[Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        if not all(isinstance(site, LayerSite) for site in sites):
            # Another library's router is patched, and code that was compiled before might not notice.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for site, ids in zip(sites, by_site, strict=True):
            stack.enter_context(site.replaying(ids))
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
