"""Compares a sharded layer with the same layer in one process. Every rank works out the whole answer for itself."""

import copy
import io
from contextlib import contextmanager

import pytest
import torch
from rank_pools import world_mesh
from torch import distributed
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from moe_hal import MoE, rebalance
from moe_hal.parallel import AllReduce, AllToAll, shard_experts, sum_gradients

H, S = 16, 3
PLANS = {"all_to_all": AllToAll(), "experts": AllReduce("experts"), "width": AllReduce("width")}
needs_a_mesh_for_each_parameter = pytest.mark.skipif(
    not hasattr(_fsdp_common, "ShardPlacementResult"), reason="this torch has one mesh for a call of fully_shard"
)


def make_layer(experts=8, top_k=2, hidden=H, width=14, **options):
    layer = MoE(hidden, width, experts, top_k, **options)
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            if name.endswith(("b13", "b2", "bias")):  # They start as zeros, which would hide one that is added twice.
                tensor.normal_(std=0.1)
    return layer


def sharded_copy(layer, plan, mesh=None):
    return shard_experts(copy.deepcopy(layer), mesh or world_mesh(), PLANS.get(plan, plan))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole_state(layer):
    return {key: whole(tensor) for key, tensor in layer.state_dict().items()}


def batch_place(layer):
    """How many parts the batch has, and which is this rank's."""
    rank, size, ranks = distributed.get_rank(), distributed.get_world_size(), layer.experts.ranks
    return (size, rank) if isinstance(layer.experts.plan, AllToAll) else (size // ranks.size, rank // ranks.size)


def backward(call, x, grad, **options):
    x = x.clone().requires_grad_()
    out = call(x, **options, return_losses=True)
    ((out.output * grad).sum() + 3 * out.aux_loss + 2 * out.sequence_aux_loss + out.z_loss).backward()
    return out, x.grad


def assert_trains_alike(plain, sharded, sequences=(3, 1, 4, 2), *, call=None, masked=False, ids=None):
    """`sequences` says how many of them each part of the batch has. `ids` [K] sends every token to those experts."""
    call = sharded if call is None else call
    parts, part = batch_place(sharded)
    total, first = sum(sequences[:parts]), sum(sequences[:part])
    mine = slice(first, first + sequences[part])
    x, grad = torch.randn(2, total, S, plain.hidden_size)
    options = {"mask": torch.rand(total, S) < 0.6} if masked else {}
    options |= {"ids": torch.tensor(ids).expand(total, S, -1)} if ids else {}
    plain.zero_grad()
    sharded.zero_grad()

    expected, expected_grad = backward(plain, x, grad, **options)
    found, found_grad = backward(call, x[mine], grad[mine], **{k: v[mine] for k, v in options.items()})
    sum_gradients(sharded)

    assert_close(found.output, expected.output[mine])
    assert_close(found_grad, expected_grad[mine])
    assert_close(found.tokens_per_expert, expected.tokens_per_expert)
    shares = torch.stack(found[1:4]).detach() * parts / distributed.get_world_size()
    distributed.all_reduce(shares)
    assert_close(shares, torch.stack(expected[1:4]))
    grads = {name: parameter.grad for name, parameter in plain.named_parameters()}
    assert_close({name: whole(p.grad).view_as(grads[name]) for name, p in sharded.named_parameters()}, grads)
    assert_close(rebalance(sharded), rebalance(plain, group=alone()))
    assert_close(sharded.router.bias, plain.router.bias)


def alone():
    return world_mesh(distributed.get_world_size()).get_group(1)


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def unpickled(data, weights_only=True):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def files_of_all_ranks(value):
    """What `torch.save` writes on each rank."""
    files = [None] * distributed.get_world_size()
    distributed.all_gather_object(files, pickled(value))
    return files


@contextmanager
def refused(model, error, message):
    """The block must raise, and leave every tensor of `model` as it was."""

    def held():
        tensors = (*model.named_parameters(), *model.named_buffers())
        return {name: (t.to_local() if isinstance(t, DTensor) else t).detach().clone() for name, t in tensors}

    before = held()
    with pytest.raises(error, match=message):
        yield
    assert_close(held(), before, rtol=0, atol=0)
