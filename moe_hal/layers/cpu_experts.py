"""Moves a model to an accelerator, all but some layers' experts."""

import operator
from collections.abc import Collection, Iterable
from numbers import Integral
from typing import TypeVar

import torch
from torch import nn

from moe_hal.layers.expert_weights import ExpertWeights
from moe_hal.layers.experts import Experts
from moe_hal.layers.host import keep_on_host, release_from_host, with_adapters
from moe_hal.layers.moe import MoE
from moe_hal.ops.checks import check_count

Layers = int | Iterable[int] | None
TorchDevice = torch.device | str | int | None
_Model = TypeVar("_Model", bound=nn.Module)


def keep_experts_on_cpu(model: _Model, device: TorchDevice, layers: Layers = None) -> _Model:
    """`model.to(device)`, but routed experts stay in host memory and run on the CPU. Only activations cross.

    They stay there through later moves, and follow casts. Another call replaces this one's choice.

    Args:
        model: An `MoE`, or a module that holds some. Routers and shared experts go to `device`.
        device: A torch device. None moves nothing else, as for a model on `meta` that `to_empty` will place.
        layers: Left out, all. A count means the first so many, and `0` none; or give their numbers. A layer's number is
            the first in its name, as in `layers.3.mlp`, so layers with no experts count too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, but is {type(model).__name__}")
    if not (experts := routed_experts(model)):
        raise ValueError(
            f"{type(model).__name__} holds no MoE layer; for a transformers model, use the keep_experts_on_cpu of "
            "moe_hal.integrations.transformers"
        )
    place(model, experts, choose(model, experts, device, layers), device)
    return model


def routed_experts(model: nn.Module) -> set[nn.Module]:
    """Those of moe_hal's own layers."""
    shared = (layer.shared for layer in model.modules() if isinstance(layer, MoE) and layer.shared is not None)
    experts: set[nn.Module] = {module for module in model.modules() if isinstance(module, ExpertWeights)}
    return experts.difference(*(part.modules() for part in shared))


def choose(model: nn.Module, experts: Collection[nn.Module], device: TorchDevice, layers: Layers) -> set[nn.Module]:
    """The experts that stay. It changes nothing, and raises for all that can be known to go wrong."""
    _check_movable(model, experts, device)
    numbered = [(layer_number(path), module) for path, module in model.named_modules(remove_duplicate=False)]
    wanted = _numbers(layers, {number for number, _ in numbered})
    chosen = [module for number, module in numbered if module in experts and number in wanted]
    held = {tensor for module in chosen for tensor in (*module.parameters(), *module.buffers())}
    # A weight that layers share can be in only one place.
    return {module for module in experts if not held.isdisjoint((*module.parameters(), *module.buffers()))}


def place(model: nn.Module, experts: Collection[nn.Module], chosen: Collection[nn.Module], device: TorchDevice) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        for part in with_adapters(path) if module in experts else ():
            (keep_on_host if module in chosen else release_from_host)(model.get_submodule(part))
    if device is not None:
        model.to(device)


def layer_number(path: str) -> int:
    return next((int(step) for step in path.split(".") if step.isdecimal()), 0)


def _numbers(layers: Layers, known: set[int]) -> set[int]:
    if layers is None:
        return known
    if isinstance(layers, bool | str) or not isinstance(layers, Integral | Iterable):
        raise TypeError(f"layers must be None for all, a count, or layers' numbers, but is {layers!r}")
    if not isinstance(layers, Iterable):
        count = check_count("layers", layers, minimum=0)
        return {number for number in known if number < count}
    numbers = set(map(operator.index, layers))
    if unknown := sorted(numbers - known):
        raise ValueError(f"layers has {unknown[0]}, but the model's are numbered from 0 to {max(known)}")
    return numbers


def _check_movable(model: nn.Module, experts: Collection[nn.Module], device: TorchDevice) -> None:
    for module in model.modules():
        if hasattr(module, "_hf_hook"):
            raise ValueError(
                'accelerate has placed this model; load it with no device_map, or map its experts to "cpu" there'
            )
        sharded = isinstance(module, ExpertWeights) and not isinstance(module, Experts)
        if sharded or getattr(module, "_is_fsdp_managed_module", False) or (module in experts and _is_share(module)):
            raise ValueError("this model is sharded, and ranks exchange tokens or weights on their mesh's device")
    if device is not None:
        torch.empty(0, device=device)  # It raises if there is no such device.
        if any(tensor.is_meta for tensor in model.parameters()):
            raise ValueError("this model has no values yet; pass device=None, and then call to_empty(device=...)")


def _is_share(experts: nn.Module) -> bool:
    """Of another library's experts, as we or that library leave them."""
    own = vars(experts)
    distributed = any(hasattr(parameter, "device_mesh") for parameter in experts.parameters())
    return distributed or "unwrappable" in experts._modules or "ranks" in own or bool(own.get("_is_expert_parallel"))
