"""Makes a model that is set to moe_hal run all its routed experts on it, or say which it cannot.

transformers takes the setting from any model, and passes it on only to those that it knows to use its interface.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from moe_hal.integrations.transformers.experts import IMPLEMENTATION, experts_modules
from moe_hal.layers.expert_weights import ExpertWeights

# Shared experts take every token, so they are dense layers.
_EXPERTS_CLASS = re.compile(r"(?<!Shared)Experts$|Mo[eE](Block|Layer)?$")


def check_served(model: nn.Module, is_asked: Callable[[Any], bool] = lambda config: True) -> None:
    """Raises if the model has experts that moe_hal cannot run, in a part whose config asks for it.

    A dense model has nothing to run with it, which misleads nobody.
    """
    for path, module, config in _unserved(model, "", None, set(experts_modules(model))):
        if is_asked(config):
            swapped = type(module).__module__.startswith(("transformers.integrations.", "transformers.quantizers."))
            cause = "a quantiser has put there" if swapped else "takes no experts_implementation"
            step = "load it with load_quantized, or " if swapped else ""
            raise ValueError(
                f"{type(model).__name__} runs {path or 'its experts'} in {type(module).__name__}, which {cause}, so "
                f"moe_hal cannot serve it; {step}leave {IMPLEMENTATION!r} out"
            )


def check_as_configured(model: nn.Module) -> None:
    check_served(model, lambda config: config._experts_implementation == IMPLEMENTATION)


def _unserved(module: nn.Module, path: str, config: Any, served: set[Any]) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each with its path, and the config of the innermost model around it."""
    if module in served or type(module).__module__.startswith("moe_hal."):
        return
    if isinstance(module, PreTrainedModel):
        config = module.config
    elif _looks_like_experts(module, path) and not any(_runs_on_us(inner, served) for inner in module.modules()):
        inside = dict(module.named_children()).get("experts")
        yield (path, module, config) if inside is None else (f"{path}.experts", inside, config)
        return
    for name, child in module.named_children():
        yield from _unserved(child, f"{path}.{name}".removeprefix("."), config, served)


def _looks_like_experts(module: nn.Module, path: str) -> bool:
    named = path.rpartition(".")[2] == "experts" or _EXPERTS_CLASS.search(type(module).__name__)
    return bool(named) and bool(module._parameters or module._buffers or module._modules)


def _runs_on_us(module: nn.Module, served: set[Any]) -> bool:
    return module in served or isinstance(module, ExpertWeights)


def set_implementation(original: Callable[[Any, Any], None], model: Any, request: Any) -> None:
    """`original` is transformers' own method. It leaves out the families that we adopt, and classes of users' own."""
    asked = dict(_requests(model.config, request))

    def wanted(config: Any) -> Any:
        return asked.get(id(config), asked[id(model.config)])

    check_served(model, lambda config: wanted(config) == IMPLEMENTATION)
    original(model, request)
    # Quantised experts have a stand-in for their config.
    configs = [getattr(module.config, "model_config", module.config) for module in experts_modules(model)]
    for config in [model.config, *configs] if configs else []:
        name, current = wanted(config), config._experts_implementation
        if name is not None and name != current and IMPLEMENTATION in (name, current):
            config._experts_implementation_internal = model.get_correct_experts_implementation(name)


def _requests(config: Any, request: Any) -> Iterator[tuple[int, Any]]:
    """What is asked of a config and of those inside it, by their ids. None leaves one as it is."""
    by_part = isinstance(request, dict)
    yield id(config), request.get("") if by_part else request or "auto"
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            yield from _requests(inner, request.get(key) or {} if by_part else request)
