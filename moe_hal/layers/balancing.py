"""Balancing with no loss: after each optimiser step, the routers' biases move against their experts' loads."""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from moe_hal.layers.moe import MoE


def rebalance(model: nn.Module, *, group: "distributed.ProcessGroup | None" = None) -> dict[str, Tensor]:
    """Moves the bias of every `MoE` in `model` that has a `bias_update_rate`, and starts all loads again from zero.

    Call it beside `optimizer.step()`. Nothing else moves a bias, so every micro-batch of a step, and every
    recomputation, routes with the same one.

    Args:
        group: The ranks that hold these same layers and see different tokens. Their loads are summed, so all must
            call. `DistributedDataParallel` supplies its own; any other model in a job of several ranks needs one.

    Returns:
        Each layer's load since the last call, as int64 [E], by the layer's name in `model`.
    """
    routers = {name: module.router for name, module in model.named_modules() if isinstance(module, MoE)}
    if not routers:
        raise ValueError(f"{type(model).__name__} holds no moe_hal.MoE layer, so there is nothing to balance")
    loads = _sum_over_ranks([router.load for router in routers.values()], group or _group_of(model))
    for router, load in zip(routers.values(), loads, strict=True):
        router.update_bias(load.to(router.load.device))
        router.load.zero_()
    return dict(zip(routers, loads, strict=True))


def _group_of(model: nn.Module) -> "distributed.ProcessGroup | None":
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            group: distributed.ProcessGroup = module.process_group
            return group
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        # With no sum, replicas' biases would drift apart. With a sum over all ranks, pipeline stages would be mixed.
        raise ValueError(
            "rebalance cannot tell which ranks hold copies of these layers; pass them as group=, which is "
            "torch.distributed.group.WORLD if all do"
        )
    return None


def _sum_over_ranks(loads: list[Tensor], group: "distributed.ProcessGroup | None") -> list[Tensor]:
    """Copies of `loads`, summed with one collective for all layers."""
    joined = torch.cat([load.to(loads[0].device) for load in loads])
    if group is not None:
        distributed.all_reduce(joined, group=group)
    return list(joined.split([len(load) for load in loads]))
