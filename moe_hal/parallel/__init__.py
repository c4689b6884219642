"""Spreads the experts of `MoE` layers over the ranks of a `DeviceMesh`."""

from moe_hal.parallel.gradients import clip_grad_norm_, parameter_groups, sum_gradients
from moe_hal.parallel.launch import join_ranks
from moe_hal.parallel.plans import AllReduce, AllToAll
from moe_hal.parallel.sharding import shard_experts

__all__ = [
    "AllReduce",
    "AllToAll",
    "clip_grad_norm_",
    "join_ranks",
    "parameter_groups",
    "shard_experts",
    "sum_gradients",
]
