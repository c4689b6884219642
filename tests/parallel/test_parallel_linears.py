"""The layers of `replace_linears` under FSDP2 and tensor parallelism."""

import copy

import pytest
import torch
from rank_pools import on_ranks, world_mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from moe_hal.integrations.transformers import replace_linears


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


@on_ranks(2)
def test_fsdp_trains_floats_beside_codes():
    model, x = replace_linears(block(), "int8", exclude=["0"], progress=False), torch.randn(3, 32)
    whole = copy.deepcopy(model)
    for part in (model[0], model):
        fully_shard(part, mesh=world_mesh())
    for each in (model, whole):
        each(x).square().sum().backward()
    found = [parameter.grad.full_tensor() for parameter in model.parameters()]
    torch.testing.assert_close(found, [parameter.grad for parameter in whole.parameters()])
    with pytest.raises(ValueError, match="sharded"):
        replace_linears(model, "int8")


@on_ranks(2)
def test_tensor_parallelism_runs_floats_and_refuses_codes():
    plan, whole = {"0": ColwiseParallel(), "2": RowwiseParallel()}, block()
    x = torch.randn(3, 32)
    torch.testing.assert_close(parallelize_module(replace_linears(block()), world_mesh(), plan)(x) + 0, whole(x))
    with pytest.raises(AttributeError, match="this weight is quantised"):
        parallelize_module(replace_linears(block(), "int8", progress=False), world_mesh(), plan)(x)
