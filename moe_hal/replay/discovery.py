"""Finding a model's routers."""

import sys
from types import ModuleType

from torch import nn

from moe_hal.layers.moe import MoE
from moe_hal.replay.sites import LayerSite, Site


def find_sites(model: nn.Module) -> list[Site]:
    """The model's routers, in the order of `model.modules()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    integration = transformers_integration()
    foreign: dict[str, Site] = {site.name: site for site in integration.find_sites(model)} if integration else {}
    sites: list[Site] = []
    for name, module in model.named_modules():
        if isinstance(module, MoE):
            sites.append(LayerSite(name, module.router.num_experts, module.router.top_k, module.router, module))
        elif name in foreign:
            sites.append(foreign[name])

    refusal = f"cannot record or replay the routes of {type(model).__name__}"
    if not sites:
        raise ValueError(f"{refusal}: it holds neither a moe_hal.MoE nor a transformers model with top-k routers")
    if len(choices := {site.top_k for site in sites}) > 1:
        raise ValueError(f"{refusal} as one tensor: its layers have top_k of {sorted(choices)}; pass its parts singly")
    return sites


def transformers_integration() -> ModuleType | None:
    """None in a program that has not loaded transformers, and so has none of its models."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    from moe_hal.integrations.transformers import replay

    return replay
