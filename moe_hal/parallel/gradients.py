"""What a training step needs when some parameters are sharded and the others are whole, or are FSDP's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.parallel.adoption import wrapper_of
from moe_hal.parallel.agreement import check_agreement, describe_values
from moe_hal.parallel.fsdp import reshard
from moe_hal.parallel.plans import AllToAll
from moe_hal.parallel.shares import Share, experts_in, layers_in, sharded_parameters
from moe_hal.parallel.summing import Groups, is_partial, local, sum_over
from moe_hal.parallel.wrappers import outside_wrappers, wrapper_inside


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The parameters for an optimiser, with the experts last. Torch's foreach and fused ones need one mesh a group."""
    reshard(model)
    sharded = sharded_parameters(model)
    groups: dict[tuple[bool, DeviceMesh | None], list[nn.Parameter]] = {}
    for parameter in sorted(model.parameters(), key=lambda parameter: parameter in sharded):
        groups.setdefault((parameter in sharded, getattr(parameter, "device_mesh", None)), []).append(parameter)
    return [{"params": parameters} for parameters in groups.values()]


@torch.no_grad()
def sum_gradients(model: nn.Module) -> None:
    """Makes every gradient that of the sum of the ranks' losses, for a model with no DDP or FSDP.

    Call it on every rank, before each step. Backward has done this for the experts within one copy of them. This sums
    the rest. What it has summed before counts once, so it may also follow each micro-batch.
    """
    if _is_wrapped(model):
        raise ValueError(
            "DDP or FSDP has wrapped this model or a part of it, and averages gradients; wrap it whole, train through "
            "the wrapper, and leave sum_gradients out"
        )
    experts = _sharded_experts(model)
    if not experts.replicas_compared:  # A model that was sharded on the meta device had no values then.
        check_agreement(describe_values(dict(model.named_parameters())), experts.mesh)
        experts.replicas_compared = True
    for groups, parameters in zip(_groups_to_sum(experts), _whole_and_sharded(model), strict=True):
        sum_over(groups, parameters, torch.device(experts.mesh.device_type))


def check_summed(experts: Share, parameters: Mapping[str, Tensor]) -> None:
    if name := _first_partial(experts, parameters):
        raise RuntimeError(_unsummed(name))


def check_wrapped(model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
    if name := _first_unwrapped(model, parameters):
        raise RuntimeError(_unwrapped(name))


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, *, stages: distributed.ProcessGroup | None = None) -> Tensor:
    """Scales the gradients down to an L2 norm of `max_norm`, and gives the norm that one process would find.

    Args:
        stages: In a pipeline, the ranks that hold the rest of the model.
    """
    reshard(model)
    parameters = dict(model.named_parameters())
    if _is_wrapped(model):
        partial, explain = _first_unwrapped(model, parameters), _unwrapped
    else:
        partial, explain = _first_partial(_sharded_experts(model), parameters), _unsummed
    meshes = [experts.mesh for experts in experts_in(model)[:1]]
    device = torch.device(meshes[0].device_type) if meshes else _device_of(next(model.parameters()))

    # By the groups that divide them. Every rank lists them in one order, whichever gradients it has.
    grads: dict[tuple[str, ...], list[Tensor]] = {(): []}
    for parameter in parameters.values():
        found = grads.setdefault(_dividing_groups(parameter), [])
        if parameter.grad is not None:
            found.append(_own_gradient(parameter))
    square = torch.zeros((), device=device)
    for groups, found in grads.items():
        square += sum_over_ranks(nn.utils.get_total_norm(found).to(device, torch.float32).square(), groups)

    stage_groups = () if stages is None else (stages.group_name,)
    all_groups = (*(group.group_name for mesh in meshes for group in mesh.get_all_groups()), *stage_groups)
    if sum_over_ranks(square.new_tensor(float(partial is not None)), all_groups):  # So that none is left waiting.
        raise RuntimeError(explain(partial or "a parameter on another rank"))
    norm = sum_over_ranks(square, stage_groups).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # As in torch.
    for found in grads.values():
        for grad in found:
            grad.mul_(factor.to(grad.device))
    return norm


def _device_of(parameter: Tensor) -> torch.device:
    """That of its collectives. FSDP may keep the parameter itself on the host."""
    return torch.device(parameter.device_mesh.device_type) if isinstance(parameter, DTensor) else parameter.device


def _dividing_groups(parameter: Tensor) -> tuple[str, ...]:
    if not isinstance(parameter, DTensor):
        return ()
    dimensions = zip(parameter.device_mesh.get_all_groups(), parameter.placements, strict=True)
    return tuple(group.group_name for group, placement in dimensions if not placement.is_replicate())


def _own_gradient(parameter: Any) -> Tensor:
    """For an uneven cut, torch 2.10 leaves the whole gradient on every rank, where a norm would count it many times."""
    if isinstance(parameter, DTensor) and parameter.grad.placements != parameter.placements:  # type: ignore[union-attr]
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)  # type: ignore[union-attr]
    return local(parameter.grad)


def _is_wrapped(model: nn.Module) -> bool:
    return any(experts.convention is not None for experts in experts_in(model)) or wrapper_inside(model) is not None


def _sharded_experts(model: nn.Module) -> Share:
    """One layer's, which stands for all."""
    found = experts_in(model)
    if not found:
        raise ValueError(f"{type(model).__name__} has no sharded experts; call shard_experts first")
    if any(experts.mesh != found[0].mesh or type(experts.plan) is not type(found[0].plan) for experts in found):
        raise ValueError("these layers were sharded with different meshes or plans; pass the model's parts singly")
    ours = sharded_parameters(model)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and parameter not in ours:
            raise ValueError(f"{name} was not sharded by shard_experts, so what sharded it must handle its gradient")
    return found[0]


def _whole_and_sharded(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    parameters = list(model.parameters())
    return [p for p in parameters if not isinstance(p, DTensor)], [p for p in parameters if isinstance(p, DTensor)]


def _groups_to_sum(experts: Share) -> tuple[Groups, Groups]:
    """The ranks over which backward leaves a gradient in parts: a whole parameter's, and a sharded one's."""
    *copies, sharing = experts.mesh.get_all_groups()
    for_whole = [*copies, sharing] if isinstance(experts.plan, AllToAll) else copies
    return [group for group in for_whole if group.size() > 1], [group for group in copies if group.size() > 1]


def _first_partial(experts: Share, parameters: Mapping[str, Tensor]) -> str | None:
    for_whole, for_sharded = _groups_to_sum(experts)
    for name, parameter in parameters.items():
        if (for_sharded if isinstance(parameter, DTensor) else for_whole) and is_partial(parameter):
            return name
    return None


def _first_unwrapped(model: nn.Module, parameters: Mapping[str, Tensor]) -> str | None:
    """A parameter that has a gradient, in a model of which wrappers hold only other parts."""
    wrappers = set(map(wrapper_of, experts_in(model)))
    if "" in layers_in(model) and None not in wrappers:  # It is one layer, and a wrapper has adopted it whole.
        return None
    outside = set(outside_wrappers(model))
    for wrapper in wrappers:
        outside.difference_update(() if wrapper is None or not outside else wrapper.parameters())
    return next(
        (name for name, parameter in parameters.items() if parameter in outside and is_partial(parameter)), None
    )


def _unsummed(name: str) -> str:
    return (
        f"the gradient of {name} is only one rank's part; call moe_hal.parallel.sum_gradients(model) on every rank, "
        "after the last backward and before clipping or stepping"
    )


def _unwrapped(name: str) -> str:
    return (
        f"the gradient of {name} is only one rank's part, since no DDP or FSDP holds it; a model that has been wrapped "
        "in part must be wrapped whole, and trained through its wrapper"
    )
