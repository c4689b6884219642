"""Lets `DistributedDataParallel` wrap a model with sharded experts. It has no hook, so its constructor is extended."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import distributed, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_hal.parallel.adoption import Wrapper, adopt, ranks_of, settle
from moe_hal.parallel.shares import experts_in, is_share
from moe_hal.parallel.wrappers import check_one_wrapper

# Each would take hold of the experts, whatever DDP is told to ignore.
_UNFIT_OPTIONS = {"mixed_precision": "use torch.autocast", "delay_all_reduce_named_params": "leave it out"}
_construct = DistributedDataParallel.__init__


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
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, sorted(ignored))
    _construct(ddp, module, *arguments, **options)
    adopt(module, ddp, adoptions)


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
    names = []
    for path, module in model.named_modules(remove_duplicate=False):
        if is_share(module):
            names += [name for name, parameter in module.named_parameters(path) if isinstance(parameter, DTensor)]
            names += [name for name, _ in module.named_buffers(path)]
    return names


def install() -> None:
    DistributedDataParallel.__init__ = _construct_around_shares  # type: ignore[method-assign, assignment]
