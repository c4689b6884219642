"""Lets `fully_shard` wrap a model with sharded experts. This is all the contact with its internals.

It has no hook, so two of its methods are extended: where it takes hold of parameters, and where a forward starts. Only
then is it known how the parts were wrapped, and what the gradients are divided by.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor, Shard

from moe_hal.parallel.adoption import Handling, Wrapper, adopt, check_spans, ranks_of, settle, wrapper_of
from moe_hal.parallel.agreement import check_mesh
from moe_hal.parallel.plans import AllReduce
from moe_hal.parallel.shares import Share, experts_in, layers_in, sharded_parameters
from moe_hal.parallel.wrappers import check_one_wrapper

_take_parameters, _start_forward = FSDPParamGroup.__init__, FSDPState._root_pre_forward
# On the state of an outermost FSDP module: its parameter groups, what it ignores, and their settings as last seen.
_SEEN = "_moe_hal_seen"


def expert_placement(model: nn.Module, mesh: DeviceMesh) -> Callable[[nn.Parameter], Any]:
    """A `shard_placement_fn` for `fully_shard`, which shards each rank's experts again over the ranks of `mesh`.

    So one call wraps a whole block, which can then compile as one graph.

    Args:
        model: It has been through `shard_experts`, and not yet through `fully_shard`.
        mesh: The ranks that hold the same experts. With two dimensions, the first keeps copies, as in HSDP.
    """
    check_mesh(mesh)
    internals: Any = _fsdp_common
    if not hasattr(internals, "ShardPlacementResult"):
        raise ValueError("this torch has one mesh for a call of fully_shard; upgrade it, or wrap the experts first")
    if mesh.ndim > 2:
        raise ValueError(f"mesh must have one or two dimensions, but has {mesh.ndim}")
    if not experts_in(model):
        raise ValueError(f"{type(model).__name__} has no sharded experts; call shard_experts first")
    if mesh.ndim == 1:
        info = internals.FSDPMeshInfo(mesh, shard_mesh_dim=0)
    else:
        info = internals.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    holders = experts_in(model)

    def placement(parameter: Any) -> Any:
        if not isinstance(parameter, DTensor) or not any(parameter in sharded_parameters(each) for each in holders):
            return None
        # Between experts if they go round evenly, or else between their rows, so that no rank holds padding.
        by_rows = len(parameter) % (parameter.device_mesh.size(-1) * mesh.size(-1)) != 0
        dim = int(by_rows and parameter.size(1) % mesh.size(-1) == 0)
        # With one expert rank, `mesh` has all of FSDP's ranks, and FSDP takes no second description of those.
        return Shard(dim) if parameter.device_mesh.size() == 1 else internals.ShardPlacementResult(Shard(dim), info)

    return placement


def reshard(model: nn.Module) -> None:
    """After a forward, FSDP may leave its gathered copies in place of the parameters that train."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@functools.wraps(_take_parameters)
def _take_what_fits(
    group: Any, params: list[nn.Parameter], modules: Any, mesh_info: Any, *arguments: Any, **options: Any
) -> None:
    """Experts are left out where FSDP's ranks hold different ones, or are ranks of their mesh already."""
    tree = nn.ModuleList(modules)
    holders = sharded_parameters(tree)
    kept = [p for p in params if p not in holders or _can_reshard(holders[p], mesh_info)]
    if holders and not kept:
        raise ValueError(
            "FSDP can shard only whole experts again, over ranks that shard_experts was not given: pass that "
            'mesh["ep"] and FSDP mesh["dp"], or leave the experts to the FSDP around their layer'
        )
    whole = set(kept).difference(holders)
    for layer in layers_in(tree).values():
        for experts in () if whole.isdisjoint(layer.parameters()) else experts_in(layer):
            check_spans(experts, "FSDP", _ranks_in(mesh_info.mesh))
    resharded = {holders[p] for p in kept if p in holders}
    if any(holders[p] in resharded for p in holders.keys() - set(kept)):
        raise ValueError("FSDP must shard all the weights of a layer's experts over one mesh, or ignore them all")
    if not all(experts.mesh.mesh_dim_names and mesh_info.mesh.mesh_dim_names for experts in resharded):
        raise ValueError("FSDP can shard experts again only on slices of one mesh that has mesh_dim_names")
    _take_parameters(group, kept, modules, mesh_info, *arguments, **options)
    for experts in resharded:
        experts.resharded = True
    group.holds_only_experts, group.experts = not whole, resharded


def _can_reshard(experts: Share, mesh_info: Any) -> bool:
    if experts.plan == AllReduce("width"):  # Its checkpoints are made from whole shares.
        return False
    if getattr(mesh_info, "is_spmd_mesh", False):  # `dp_mesh_dims` names the dimensions of the experts' own mesh.
        return len(_ranks_in(mesh_info.mesh) & ranks_of(experts.mesh.get_all_groups()[-1])) == 1
    overlap = _ranks_in(mesh_info.mesh) & _ranks_in(experts.mesh)
    shared_names = set(mesh_info.mesh.mesh_dim_names or ()) & set(experts.mesh.mesh_dim_names or ())
    return len(overlap) == 1 and not shared_names


def _ranks_in(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


@functools.wraps(_start_forward)
def _start_with_convention(state: Any, *arguments: Any, **options: Any) -> Any:
    if state._is_root is not False:
        _follow(state)
    return _start_forward(state, *arguments, **options)


def _follow(state: Any) -> None:
    """Between steps, a program may change FSDP's divisor, or what trains."""
    root = state._modules[0]
    if _SEEN not in vars(state):
        vars(state)[_SEEN] = (_groups_in(root), _ignored_in(root), None) if experts_in(root) else None
    if vars(state)[_SEEN] is None:
        return
    groups, ignored, earlier = vars(state)[_SEEN]
    settings = [(group.gradient_divide_factor, group.force_sum_reduction_for_comms, _trains(group)) for group in groups]
    settings += [parameter.requires_grad for parameter in ignored]
    if settings != earlier:
        _adopt(root, groups)
        vars(state)[_SEEN] = groups, ignored, settings


def _adopt(root: nn.Module, groups: list[Any]) -> None:
    check_one_wrapper(root, allowed=FSDPModule)
    if any(wrapper_of(experts) not in (None, *root.modules()) for experts in experts_in(root)):
        raise ValueError("these experts are under another wrapper too; use either DDP or FSDP, and call the outermost")
    dense = [group for group in groups if not getattr(group, "holds_only_experts", False)]
    dense = [group for group in dense if _trains(group)] or dense
    found = {(_ranks_in(group.mesh_info.mesh), _divisor(group)) for group in dense}
    if not found:
        raise ValueError("FSDP holds no parameter but sharded experts; wrap their layer or the whole model too")
    if len(found) > 1:
        raise ValueError(
            "the FSDP modules around sharded experts differ in their ranks or their gradient divide factors "
            f"{sorted(divisor for _, divisor in found)}; set the same on each"
        )
    managed = {each for group in groups for each in _parameters(group)}
    adopt(root, root, settle(root, Wrapper("FSDP", *found.pop(), managed), _handling(root, groups)))


def _handling(root: nn.Module, groups: list[Any]) -> dict[Share, Handling]:
    handling: dict[Share, Handling] = {}
    for module in root.modules():  # The innermost policy comes last.
        if isinstance(module, FSDPModule):
            dtype = module._get_fsdp_state()._mp_policy.param_dtype
            handling |= dict.fromkeys(experts_in(module), Handling(dtype=dtype))
    for group in groups:
        for experts in getattr(group, "experts", ()):
            handling[experts] = Handling(group.mesh_info.mesh.get_all_groups(), _divisor(group))
    return handling


def _groups_in(root: nn.Module) -> list[Any]:
    states: Iterable[Any] = dict.fromkeys(m._get_fsdp_state() for m in root.modules() if isinstance(m, FSDPModule))
    # Older releases have at most one group for each call of `fully_shard`.
    found = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    return [group for groups in found for group in groups if group is not None]


def _ignored_in(root: nn.Module) -> list[nn.Parameter]:
    managed = {each for group in _groups_in(root) for each in _parameters(group)}
    return [parameter for parameter in root.parameters() if parameter not in managed]


def _parameters(group: Any) -> set[nn.Parameter]:
    """As their modules hold them now, gathered or not."""
    return {getattr(each._module_info.module, each._module_info.param_name) for each in group.fsdp_params}


def _trains(group: Any) -> bool:
    return any(each.sharded_param.requires_grad for each in group.fsdp_params)


def _divisor(group: Any) -> float:
    factor: float | None = group.gradient_divide_factor
    if factor is None:
        return float(group.mesh_info.mesh.size())
    policy = group.mp_policy
    reduced_in = policy.reduce_dtype or policy.param_dtype or group.fsdp_params[0].sharded_param.dtype
    divides_apart = group.force_sum_reduction_for_comms or reduced_in not in (torch.float32, torch.bfloat16)
    if factor != 1 and divides_apart and getattr(group.mesh_info, "shard_mesh_size", 1) == 1:
        raise ValueError(
            f"where FSDP shards over one rank and reduces by sums, it divides by its factor of {factor} twice; leave "
            "that module's factor unset, since the experts' gradients need none"
        )
    return factor


def install() -> None:
    FSDPParamGroup.__init__ = _take_what_fits  # type: ignore[method-assign, assignment]
    FSDPState._root_pre_forward = _start_with_convention  # type: ignore[method-assign, assignment]
