"""Spreads the experts of `MoE` layers or of a transformers model over the ranks of a `DeviceMesh`."""

from moe_hal.parallel import ddp, fsdp
from moe_hal.parallel.fsdp import expert_placement
from moe_hal.parallel.gradients import clip_grad_norm_, parameter_groups, sum_gradients
from moe_hal.parallel.launch import join_ranks
from moe_hal.parallel.plans import AllReduce, AllToAll
from moe_hal.parallel.sharding import shard_experts

__all__ = [
    "AllReduce",
    "AllToAll",
    "clip_grad_norm_",
    "expert_placement",
    "join_ranks",
    "parameter_groups",
    "shard_experts",
    "sum_gradients",
]

# Here and not in `shard_experts`, since a sharded model may also come from a pickle.
ddp.install()
fsdp.install()
