"""Lets `DistributedDataParallel` wrap a model with sharded experts. It has no hook, so two methods are extended."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from moe_hal.parallel.adoption import Wrapper, adopt, ranks_of, settle
from moe_hal.parallel.shares import experts_in, is_share, sharded_parameters
from moe_hal.parallel.wrappers import check_one_wrapper

# Each would take hold of the experts, whatever DDP is told to ignore.
_UNFIT_OPTIONS = {"mixed_precision": "use torch.autocast", "delay_all_reduce_named_params": "leave it out"}
_construct, _find_buffers = DistributedDataParallel.__init__, DistributedDataParallel._assign_modules_buffers
_HOLDS_SHARES = "_moe_hal_holds_shares"  # On a DDP.


@functools.wraps(_construct)
def _construct_around_shares(ddp: DistributedDataParallel, module: nn.Module, *arguments: Any, **options: Any) -> None:
    if not (isinstance(module, nn.Module) and experts_in(module)):
        _construct(ddp, module, *arguments, **options)
        return
    check_one_wrapper(module)
    ranks = ranks_of(_group_in(inspect.signature(_construct).bind(ddp, module, *arguments, **options).arguments))
    ignored = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *_names_of_shares(module)}
    managed = {parameter for name, parameter in module.named_parameters() if name not in ignored}
    adoptions = settle(module, Wrapper("DDP", ranks, len(ranks), managed), {})
    if not any(p.requires_grad for p in managed) and any(p.requires_grad for p in sharded_parameters(module)):
        raise ValueError("only the sharded experts train, which DDP cannot serve; use fully_shard, or no wrapper")
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, sorted(ignored))
    _construct(ddp, module, *arguments, **options)
    vars(ddp)[_HOLDS_SHARES] = True
    adopt(module, ddp, adoptions)


@functools.wraps(_find_buffers)
def _find_buffers_outside_shares(ddp: DistributedDataParallel) -> None:
    """DDP goes by names, before each broadcast. Quantising adds some, and activation checkpointing changes them."""
    if _HOLDS_SHARES in vars(ddp):
        ddp.parameters_to_ignore.update(_names_of_shares(ddp.module))
    _find_buffers(ddp)  # type: ignore[no-untyped-call]


def _group_in(options: Mapping[str, Any]) -> Any:
    for option, advice in _UNFIT_OPTIONS.items():
        if options.get(option) is not None:
            raise ValueError(f"DDP's {option} cannot be combined with sharded experts; {advice}")
    if (mesh := options.get("device_mesh")) is None:
        return options.get("process_group") or distributed.group.WORLD
    if mesh._get_root_mesh() != mesh:  # DDP would turn every DTensor into a plain parameter.
        raise ValueError("with sharded experts, give DDP process_group=mesh.get_group() in place of device_mesh")
    return mesh.get_group()


def _names_of_shares(model: nn.Module) -> list[str]:
    """DDP would overwrite them with the first rank's. Quantised weights are buffers."""
    held = {*sharded_parameters(model), *(buffer for experts in experts_in(model) for buffer in experts.buffers())}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    # DDP also names parameters by their modules' paths, which differ under a checkpointing wrapper.
    for path, module in model.named_modules(remove_duplicate=False):
        tensors += module.named_parameters(path, recurse=False) if is_share(module) else ()
    return [name for name, tensor in tensors if tensor in held]


def install() -> None:
    DistributedDataParallel.__init__ = _construct_around_shares  # type: ignore[method-assign, assignment]
    DistributedDataParallel._assign_modules_buffers = _find_buffers_outside_shares  # type: ignore[method-assign]
