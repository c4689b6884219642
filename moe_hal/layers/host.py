"""Keeps a module in host memory, and runs it there, while the model around it is on an accelerator.

The module keeps its class, its names and its `state_dict`. Two of its methods are replaced on the instance, by objects
that survive copying and pickling, so pickled models name `_forward`, `_apply` and `_after_load`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from moe_hal.backend.selection import Device, get_backend
from moe_hal.ops.checks import autocasting
from moe_hal.tracing import constant_when_compiled

_CPU = torch.device("cpu")
# It holds the attributes that were replaced.
_REPLACED = "_replaced_on_host"


def keep_on_host(module: nn.Module) -> None:
    """From now on it follows its model's casts but not its moves, and each call's tensors go to it and back."""
    own = vars(module)
    if not is_on_host(module):
        own[_REPLACED] = {name: own[name] for name in ("forward", "backend") if name in own}
        own["forward"], own["_apply"] = partial(_forward, module, own.get("forward")), partial(_apply, module)
        if "backend" in own or isinstance(module, nn.Linear):  # The latter may go by one that its class names.
            own["backend"] = backend_on_host(getattr(module, "backend", None))
        if _after_load not in module._load_state_dict_post_hooks.values():
            module.register_load_state_dict_post_hook(_after_load)
    module._apply(lambda tensor: tensor if tensor.is_meta else tensor.cpu())


def release_from_host(module: nn.Module) -> None:
    """It goes with its model's next move."""
    if is_on_host(module):
        own = vars(module)
        for name in ("forward", "_apply", "backend"):
            own.pop(name, None)
        own.update(own.pop(_REPLACED))


def is_on_host(module: nn.Module) -> bool:
    return _REPLACED in module.__dict__


def has_own_forward(module: nn.Module) -> bool:
    """Whether something else has replaced this instance's `forward`."""
    own = module.__dict__
    if _REPLACED in own and getattr(own["forward"], "func", None) is _forward:
        return "forward" in own[_REPLACED]
    return "forward" in own


@constant_when_compiled
def backend_on_host(device: Device) -> Device:
    """The backend that was named if it takes CPU tensors, as the reference does. If not, the one that follows them."""
    return device if device is not None and get_backend(device).serves(_CPU) else None


def with_adapters(path: str) -> list[str]:
    """`path`, and then the paths of PEFT's wrappers around it, outwards. Adapters belong beside their weight."""
    paths = [path]
    while paths[-1].endswith(".base_layer"):
        paths.append(paths[-1].removesuffix(".base_layer"))
    return paths


def keep_adapters_on_host(model: nn.Module) -> None:
    """Call it once adapters have been added or loaded."""
    for path, module in list(model.named_modules()):
        if is_on_host(module):
            for wrapper in with_adapters(path)[1:]:
                keep_on_host(model.get_submodule(wrapper))


def _forward(module: nn.Module, replaced: Callable[..., Any] | None, *arguments: Any, **options: Any) -> Any:
    run = partial(type(module).forward, module) if replaced is None else replaced
    origin = next((each.device for each in (*arguments, *options.values()) if isinstance(each, Tensor)), _CPU)
    if origin.type in ("cpu", "meta"):
        return run(*arguments, **options)
    arguments, options = tree_map_only(Tensor, Tensor.cpu, (arguments, options))
    with _autocast_as(origin.type):
        result = run(*arguments, **options)
    return tree_map_only(Tensor, lambda tensor: tensor.to(origin), result)


def _autocast_as(device_type: str) -> Any:
    """Autocast is set for each type of device, and the model's is the one that counts."""
    if autocasting(device_type):
        return torch.autocast("cpu", torch.get_autocast_dtype(device_type))
    return torch.autocast("cpu", enabled=False) if autocasting("cpu") else nullcontext()


def _apply(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Every move and cast comes through here, as a function that only a trial on an empty tensor can tell about."""

    def on_host(tensor: Tensor) -> Tensor:
        trial = convert(tensor.new_empty(0))
        if trial.is_cpu or trial.is_meta:
            return convert(tensor)
        if tensor.is_meta:  # Only `to_empty` gets this far with one.
            return torch.empty_like(tensor, device=_CPU)
        return tensor.to(_CPU, trial.dtype)

    applied: nn.Module = type(module)._apply(module, on_host, recurse)
    return applied


def _after_load(module: nn.Module, _: object) -> None:
    """With `assign=True` it has taken the given tensors, wherever they are."""
    if is_on_host(module):
        keep_on_host(module)
