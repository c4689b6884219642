"""Balancing with no loss: after each optimiser step, the routers' biases move against their experts' loads."""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from moe_hal.layers.moe import MoE
from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.layers.router import router_in


def rebalance(model: nn.Module, *, group: "distributed.ProcessGroup | None" = None) -> dict[str, Tensor]:
    """Moves the bias of every `MoE` in `model` that has a `bias_update_rate`, and starts all loads again from zero.

    Call it beside `optimizer.step()`. Nothing else moves a bias, so every micro-batch of a step, and every
    recomputation, routes with the same one.

    Args:
        group: The ranks that hold these same layers and see different tokens. Their loads are summed, so all must
            call. `shard_experts` and `DistributedDataParallel` supply their own; any other model in a job of several
            ranks needs one.

    Returns:
        Each layer's load since the last call, as int64 [E], by the layer's name in `model`.
    """
    routers = {name: router_in(module.router) for name, module in model.named_modules() if isinstance(module, MoE)}
    if not routers:
        raise ValueError(f"{type(model).__name__} holds no moe_hal.MoE layer, so there is nothing to balance")
    groups = _groups_of(model) if group is None else (group.group_name,)
    loads = _summed([router.load for router in routers.values()], groups)
    for router, load in dict(zip(routers.values(), loads, strict=True)).items():  # Once, if layers share a router.
        router.update_bias(load.to(router.load.device))
        router.load.zero_()
        router.dropped.zero_()
    return dict(zip(routers, loads, strict=True))


def _groups_of(model: nn.Module) -> tuple[str, ...]:
    groups, *others = {module.token_groups for module in model.modules() if isinstance(module, MoE)}
    if groups is not None and not others:
        return groups
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return (module.process_group.group_name,)
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        # With no sum, replicas' biases would drift apart. With a sum over all ranks, pipeline stages would be mixed.
        raise ValueError(
            "rebalance cannot tell which ranks hold copies of these layers; pass them as group=, which is "
            "torch.distributed.group.WORLD if all do"
        )
    return ()


def _summed(loads: list[Tensor], groups: tuple[str, ...]) -> list[Tensor]:
    """Copies of `loads`, summed with one collective for all layers."""
    joined = sum_over_ranks(torch.cat([load.to(loads[0].device) for load in loads]), groups)
    return list(joined.split([len(load) for load in loads]))
