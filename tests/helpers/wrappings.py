"""The ways in which programs shard the experts of a model's blocks on 4 ranks, and then wrap it in FSDP or DDP.

Each takes the model, its blocks and options for the wrapper, and gives what the program calls.
"""

from rank_pools import named_mesh
from torch.distributed import fsdp
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from moe_hal.parallel import AllToAll, expert_placement, shard_experts
from moe_hal.parallel.shares import experts_in


def grid():
    return named_mesh(dp=2, ep=2)


def world():
    return named_mesh(world=4)


def shard_blocks(model, blocks, mesh=None, **options):
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh or world(), **options)
    return model


def ignored(model, blocks, **options):
    shard_experts(model, grid()["ep"], AllToAll())
    parameters = {parameter for experts in experts_in(model) for parameter in experts.parameters()}
    return shard_blocks(model, blocks, ignored_params=parameters, **options)


def unmentioned(model, blocks, **options):
    return shard_blocks(shard_experts(model, grid(), AllToAll()), blocks, **options)


def without_copies(model, blocks, **options):
    return shard_blocks(shard_experts(model, world(), AllToAll()), [], **options)


def nested(model, blocks, **options):
    shard_experts(model, grid()["ep"], AllToAll())
    for experts in experts_in(model):
        fully_shard(experts, mesh=grid()["dp"], **options)
    return shard_blocks(model, blocks, **options)


def placed(model, blocks, **options):
    shard_experts(model, grid()["ep"], AllToAll())
    return shard_blocks(model, blocks, shard_placement_fn=expert_placement(model, grid()["dp"]), **options)


def named_dimensions(model, blocks, **options):
    shard_experts(model, grid(), AllToAll())
    for experts in experts_in(model):
        fully_shard(experts, mesh=grid(), dp_mesh_dims=fsdp.DataParallelMeshDims(shard="dp"), **options)
    return shard_blocks(model, blocks, **options)


def hybrid(model, blocks, **options):
    mesh = named_mesh(replicate=2, shard=1, ep=2)
    shard_experts(model, mesh["ep"], AllToAll())
    placement = expert_placement(model, mesh["replicate", "shard"])
    return shard_blocks(model, blocks, mesh["replicate", "ep"], shard_placement_fn=placement, **options)


def replicated(model, blocks, **options):
    shard_experts(model, grid(), AllToAll())
    for part in (*blocks, model):
        replicate(part, mesh=world(), **options)
    return model


def ddp(model, blocks, **options):
    return DistributedDataParallel(shard_experts(model, grid()["ep"], AllToAll()), **options)


def divide_by(factor, *modules):
    for module in modules:
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(factor)
            module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it reduces.


WRAPPINGS = {
    each.__name__: each
    for each in (ignored, unmentioned, without_copies, nested, placed, named_dimensions, hybrid, replicated, ddp)
}
