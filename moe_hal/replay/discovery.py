"""Finding where a model chooses experts."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from moe_hal.layers.moe import MoE
from moe_hal.layers.router import router_in
from moe_hal.replay.sites import MoESite, RoutingSite
from moe_hal.replay.transformers_routers import find_router, is_moe_block, refusal


class MoELayers(NamedTuple):
    """`sites` goes by the layer's name. A layer has several where PEFT holds a copy of it for each adapter."""

    sites: dict[str, list[RoutingSite]]
    num_experts: int
    top_k: int
    drops: bool


def find_layers(model: nn.Module) -> MoELayers:
    """The model's MoE layers, in the order of `model.modules()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    sites: dict[str, list[RoutingSite]] = {}
    for path, site in _sites_in(model, (), None, set()):
        sites.setdefault(".".join(path), []).append(site)

    if not sites:
        raise refusal(model, "it holds neither a moe_hal.MoE nor a transformers model with top-k routers")
    every_site = [site for copies in sites.values() for site in copies]
    if len(choices := {site.top_k for site in every_site}) > 1:
        raise refusal(model, f"its layers have top_k of {sorted(choices)}, so they fit no one tensor; pass them singly")
    num_experts = max(site.num_experts for site in every_site)
    return MoELayers(sites, num_experts, choices.pop(), any(site.drops for site in every_site))


def check_same_layers(model: nn.Module, layers: MoELayers) -> None:
    """For the end of a block, which knew only the layers that were there when it opened."""
    known = {site.module for copies in layers.sites.values() for site in copies}
    for path, site in _sites_in(model, (), None, set()):
        if site.module not in known:
            raise refusal(model, f"{'.'.join(path)!r} was added or replaced inside the block; do that before it opens")


def is_transformers_model(module: nn.Module) -> bool:
    """A program that has not loaded transformers has none of its models, so this does not import it."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def transformers_body(model: nn.Module, layers: MoELayers) -> nn.Module | None:
    """The smallest transformers model that holds all the layers."""
    modules = {site.module for copies in layers.sites.values() for site in copies}
    bodies = [each for each in model.modules() if is_transformers_model(each) and modules <= set(each.modules())]
    return bodies[-1] if bodies else None


def _sites_in(
    module: nn.Module, path: tuple[str, ...], owner: nn.Module | None, seen: set[nn.Module]
) -> Iterator[tuple[tuple[str, ...], RoutingSite]]:
    """`owner` is the innermost transformers model around `module`."""
    if module in seen:
        return
    seen.add(module)
    if isinstance(module, MoE):
        router = router_in(module.router)
        yield path, MoESite(module, router.num_experts, router.top_k)
        return
    owner = module if is_transformers_model(module) else owner
    children = dict(module.named_children())
    if "original_module" in children and "modules_to_save" in children:  # PEFT's wrapper, which calls one of them.
        for each in (children["original_module"], *children["modules_to_save"].children()):
            yield from _sites_in(each, path, owner, seen)
        return
    router_name, routers = find_router(module, owner) if owner is not None and is_moe_block(module) else ("", [])
    for name, child in children.items():
        if name == router_name:
            yield from (((*path, name), site) for site in routers)
        else:
            yield from _sites_in(child, (*path, name), owner, seen)
