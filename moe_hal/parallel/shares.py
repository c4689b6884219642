"""Finds what `shard_experts` has left in a model, be it made of `MoE` layers or from transformers."""

from typing import Any, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_hal.parallel.collectives import Ranks
from moe_hal.parallel.convention import Convention
from moe_hal.parallel.plans import Plan


class Share(nn.Module):
    """A module that holds one rank's share of some experts. Those of transformers get these attributes, not the class.

    Attributes:
        convention: That of the DDP or FSDP around it, once there is one.
        resharded: FSDP has sharded the share again, and holds its parameters.
    """

    mesh: DeviceMesh
    ranks: Ranks
    plan: Plan
    replicas_compared: bool
    convention: Convention | None = None
    resharded = False


def experts_in(model: nn.Module) -> list[Share]:
    return [cast(Share, module) for module in model.modules() if is_share(module)]


def is_share(module: nn.Module) -> bool:
    return isinstance(vars(module).get("ranks"), Ranks)


def layers_in(model: nn.Module) -> dict[str, Any]:
    """The modules that hold sharded experts and their router, by name."""
    return {name: module for name, module in model.named_modules() if vars(module).get("token_groups") is not None}


def sharded_parameters(model: nn.Module) -> dict[nn.Parameter, Share]:
    """The experts' DTensors, each with its holder."""
    return {p: experts for experts in experts_in(model) for p in experts.parameters() if isinstance(p, DTensor)}
