"""What a training step needs when some parameters are sharded and the others are whole on every rank."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor

from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.parallel.agreement import check_agreement, describe_values
from moe_hal.parallel.experts import ShardedExperts, experts_in
from moe_hal.parallel.plans import AllToAll
from moe_hal.parallel.summing import Groups, is_partial, local, sum_over
from moe_hal.parallel.wrappers import check_none_inside


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The parameters for an optimiser. Torch's foreach and fused ones cannot mix DTensors and tensors in a group."""
    return [{"params": parameters} for parameters in _whole_and_sharded(model) if parameters]


@torch.no_grad()
def sum_gradients(model: nn.Module) -> None:
    """Makes every gradient that of the sum of the ranks' losses. Call it on every rank, before each step.

    Backward has done this for the experts within one copy of them. This sums the rest. What it has summed before
    counts once, so it may also follow each micro-batch.
    """
    experts = _sharded_experts(model)
    if not experts.replicas_compared:  # A model that was sharded on the meta device had no values then.
        check_agreement(describe_values(dict(model.named_parameters())), experts.mesh)
        experts.replicas_compared = True
    for groups, parameters in zip(_groups_to_sum(experts), _whole_and_sharded(model), strict=True):
        sum_over(groups, parameters, experts.w13.device)


def check_summed(experts: ShardedExperts, parameters: Mapping[str, Tensor]) -> None:
    if name := _first_partial(experts, parameters):
        raise _unsummed(name)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, *, stages: distributed.ProcessGroup | None = None) -> Tensor:
    """Scales the summed gradients down to an L2 norm of `max_norm`, and gives the norm that one process would find.

    Args:
        stages: In a pipeline, the ranks that hold the rest of the model.
    """
    experts = _sharded_experts(model)
    partial = _first_partial(experts, dict(model.named_parameters()))
    for parameter in _whole_and_sharded(model)[1]:
        _shard_gradient(parameter)
    whole, sharded = ([local(p.grad) for p in found if p.grad is not None] for found in _whole_and_sharded(model))
    whole_square, sharded_square = (
        nn.utils.get_total_norm(grads).to(experts.w13.device, torch.float32).square() for grads in (whole, sharded)
    )
    square = whole_square + sum_over_ranks(sharded_square, (experts.ranks.group,))
    stage_groups = () if stages is None else (stages.group_name,)
    all_groups = (*(group.group_name for group in experts.mesh.get_all_groups()), *stage_groups)
    if sum_over_ranks(square.new_tensor(float(partial is not None)), all_groups):  # So that none is left waiting.
        raise _unsummed(partial or "a parameter on another rank")
    norm = sum_over_ranks(square, stage_groups).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # As in torch.
    for grad in whole + sharded:
        grad.mul_(factor)
    return norm


def _shard_gradient(parameter: Any) -> None:
    """For an uneven cut, torch 2.10 leaves the whole gradient on every rank, where a norm would count it many times."""
    if parameter.grad is not None and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def _sharded_experts(model: nn.Module) -> ShardedExperts:
    """One layer's, which stands for all."""
    found = experts_in(model)
    if not found:
        raise ValueError(f"{type(model).__name__} has no sharded experts; call shard_experts first")
    check_none_inside(model)
    if any(experts.mesh != found[0].mesh or type(experts.plan) is not type(found[0].plan) for experts in found):
        raise ValueError("these layers were sharded with different meshes or plans; pass the model's parts singly")
    ours = {id(parameter) for experts in found for parameter in experts.parameters()}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and id(parameter) not in ours:
            raise ValueError(f"{name} was not sharded by shard_experts, so what sharded it must handle its gradient")
    return found[0]


def _whole_and_sharded(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    parameters = list(model.parameters())
    return [p for p in parameters if not isinstance(p, DTensor)], [p for p in parameters if isinstance(p, DTensor)]


def _groups_to_sum(experts: ShardedExperts) -> tuple[Groups, Groups]:
    """The ranks over which backward leaves a gradient in parts: a whole parameter's, and a sharded one's."""
    *copies, sharing = experts.mesh.get_all_groups()
    for_whole = [*copies, sharing] if isinstance(experts.plan, AllToAll) else copies
    return [group for group in for_whole if group.size() > 1], [group for group in copies if group.size() > 1]


def _first_partial(experts: ShardedExperts, parameters: Mapping[str, Tensor]) -> str | None:
    for_whole, for_sharded = _groups_to_sum(experts)
    for name, parameter in parameters.items():
        if (for_sharded if isinstance(parameter, DTensor) else for_whole) and is_partial(parameter):
            return name
    return None


def _unsummed(name: str) -> RuntimeError:
    return RuntimeError(
        f"the gradient of {name} is only one rank's part; call moe_hal.parallel.sum_gradients(model) on every rank, "
        "after the last backward and before clipping or stepping"
    )
