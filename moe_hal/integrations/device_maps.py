"""Runs on the CPU what an accelerate `device_map` offloads, if that is experts of ours or a quantised weight.

accelerate would copy all of a layer's experts to the accelerator for each token, which moves far more than the
activations do. It takes codes for buffers, and would leave those on the accelerator for good. Every `dispatch_model`,
whether transformers, PEFT or the user calls it, places modules through the one function that is wrapped here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import wrapt
from torch import nn

from moe_hal.integrations.peft.targets import runs_on_moe_hal
from moe_hal.layers.host import is_on_host, keep_on_host, with_adapters
from moe_hal.weights.stored import StoredWeight

# The attribute that marks a module whose quantised weights will arrive once it has been placed.
AWAITS_CODES = "_awaits_codes"


def extend_when_imported() -> None:
    wrapt.register_post_import_hook(_extend, "accelerate.big_modeling")


def holds_codes(module: nn.Module) -> bool:
    return any(isinstance(child, StoredWeight) for child in module.children())


def with_sharers(model: nn.Module, paths: Iterable[str]) -> list[str]:
    """These, and the other modules that hold the same codes, as a head does that is tied to its embedding."""
    modules = {model.get_submodule(path) for path in paths}
    codes = {child for module in modules for child in module.children() if isinstance(child, StoredWeight)}
    every = model.named_modules(remove_duplicate=False)
    return [path for path, module in every if module in modules or not codes.isdisjoint(module.children())]


@contextmanager
def hiding(model: nn.Module, paths: Iterable[str]) -> Iterator[None]:
    """Stands an empty module in for each of these. None may be inside another."""
    modules = {path: model.get_submodule(path) for path in paths}
    try:
        for path in modules:
            model.set_submodule(path, nn.Identity())
        yield
    finally:
        for path, module in modules.items():
            model.set_submodule(path, module)


def _extend(big_modeling: Any) -> None:
    wrapt.wrap_function_wrapper(big_modeling, "attach_align_device_hook_on_blocks", _attach_hooks)


def _attach_hooks(attach: Callable[..., None], _: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    model, offloaded = arguments[0], options["offload"]
    beside_accelerator = torch.device(options["execution_device"][""]).type != "cpu"

    def stays(path: str, module: nn.Module) -> bool:
        ours = holds_codes(module) or AWAITS_CODES in vars(module) or (beside_accelerator and runs_on_moe_hal(module))
        return is_on_host(module) or (ours and _is_offloaded(path, offloaded))

    staying = (path for path, module in model.named_modules(remove_duplicate=False) if path and stays(path, module))
    kept = {part for path in with_sharers(model, staying) for part in with_adapters(path)}
    outermost = [path for path in kept if kept.isdisjoint(_parents(path))]
    for path in outermost:
        _map_from_disk(model.get_submodule(path), path, options["weights_map"])
    for path in kept:
        keep_on_host(model.get_submodule(path))
    with hiding(model, outermost):
        attach(*arguments, **options)


def _parents(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition(".")[0]
        yield path


def _is_offloaded(path: str, offloaded: Mapping[str, bool]) -> bool:
    """By the map's entries for its own weights, or else the nearest that covers it."""
    inner = [answer for key, answer in offloaded.items() if key.startswith(f"{path}.")]
    return any(inner) if inner else next((offloaded[key] for key in (path, *_parents(path)) if key in offloaded), False)


def _map_from_disk(module: nn.Module, path: str, weights_map: Any) -> None:
    """Gives each parameter that is meant for the disk a mapping of its file, whose pages the system can drop."""
    from accelerate.utils import set_module_tensor_to_device
    from safetensors import safe_open

    for name, parameter in list(module.named_parameters()):
        if (entry := getattr(weights_map, "index", {}).get(key := f"{path}.{name}")) is None:
            continue
        if file := entry.get("safetensors_file"):
            with safe_open(file, "pt") as tensors:
                mapped = tensors.get_tensor(entry.get("weight_name", key))
        else:
            file = str(Path(weights_map.save_folder, f"{key}.dat"))
            mapped = torch.from_file(file, False, parameter.numel(), dtype=parameter.dtype).view(parameter.shape)
        set_module_tensor_to_device(module, name, "cpu", value=mapped)
