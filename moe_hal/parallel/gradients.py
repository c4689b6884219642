"""What a training step needs when some parameters are sharded and the others are whole on every rank."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor

from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.parallel.experts import ShardedExperts
from moe_hal.parallel.plans import AllToAll


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The parameters for an optimiser. Torch's foreach and fused ones cannot mix DTensors and tensors in a group."""
    return [{"params": parameters} for parameters in _whole_and_sharded(model) if parameters]


@torch.no_grad()
def sum_gradients(model: nn.Module) -> None:
    """Makes every gradient that of the sum of the ranks' losses. Call it on every rank, once before each step.

    Backward has done this for the experts within one copy of them. This sums the rest.
    """
    experts = _sharded_experts(model)
    *copies, sharing = experts.mesh.get_all_groups()
    whole, sharded = _whole_and_sharded(model)
    for group in copies:
        _sum_over(group, whole + sharded)
    if isinstance(experts.plan, AllToAll):
        _sum_over(sharing, whole)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, *, stages: distributed.ProcessGroup | None = None) -> Tensor:
    """Scales the summed gradients down to an L2 norm of `max_norm`, and gives the norm that one process would find.

    Args:
        stages: In a pipeline, the ranks that hold the rest of the model.
    """
    experts = _sharded_experts(model)
    whole, sharded = ([_local(p.grad) for p in found if p.grad is not None] for found in _whole_and_sharded(model))
    whole_square, sharded_square = (
        nn.utils.get_total_norm(grads).to(experts.w13.device, torch.float32).square() for grads in (whole, sharded)
    )
    square = whole_square + sum_over_ranks(sharded_square, (experts.ranks.group,))
    norm = sum_over_ranks(square, () if stages is None else (stages.group_name,)).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # As in torch.
    for grad in whole + sharded:
        grad.mul_(factor)
    return norm


def _sharded_experts(model: nn.Module) -> ShardedExperts:
    """One layer's, which stands for all."""
    found = [module for module in model.modules() if isinstance(module, ShardedExperts)]
    if not found:
        raise ValueError(f"{type(model).__name__} has no sharded experts; call shard_experts first")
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


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _sum_over(group: distributed.ProcessGroup, parameters: list[nn.Parameter]) -> None:
    # A parameter that only some ranks used needs zeros from the others. One that none used keeps its None.
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=parameters[0].device)
    distributed.all_reduce(used, group=group)
    pending = []
    for parameter, users in zip(parameters, used.tolist(), strict=True):
        if users:
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = grad.to_dense() if grad.is_sparse else grad
            pending.append(distributed.all_reduce(_local(parameter.grad), group=group, async_op=True))
    for work in pending:
        work.wait()
