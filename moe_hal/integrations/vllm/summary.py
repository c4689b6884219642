"""The one line that says what moe_hal serves in a loaded model, or the error if it would miss the experts."""

from collections import Counter
from typing import Any

from torch import nn

from moe_hal.backend.selection import Backend
from moe_hal.integrations.vllm import internals
from moe_hal.integrations.vllm.backend import describe, serving_backend
from moe_hal.integrations.vllm.experts import ServedExperts
from moe_hal.integrations.vllm.linears import served_weight
from moe_hal.integrations.vllm.refusals import UnservedError
from moe_hal.options import Activation


def check_method(layer: Any, method: Any) -> None:
    if not isinstance(method, ServedExperts):
        raise UnservedError(layer.layer_name, f"it does not read the weights of vLLM's {type(method).__name__}")


def report(model: nn.Module, model_config: Any, engine: Any) -> None:
    experts = [each for each in model.modules() if isinstance(each, internals.RoutedExperts)]
    for layer in experts:  # A model may have replaced the method that it was given.
        check_method(layer, layer.quant_method)
    linears = [each for each in model.modules() if isinstance(each, (internals.LinearBase, internals.ParallelLMHead))]
    served = [weight for weight in map(served_weight, linears) if weight is not None]

    if model_config is engine.model_config:  # A draft model may well have no experts.
        _check_coverage(type(model).__name__, model_config.is_moe, *internals.on_any_stage(bool(experts), bool(served)))

    internals.logger.info(
        "moe_hal serves %d layers of experts%s and %d of %d linear layers%s on backend %s",
        len(experts),
        _kinds([_describe_experts(layer) for layer in experts]),
        len(served),
        len(linears),
        _kinds([describe(weight) for weight in served]),
        _describe_backend(serving_backend(engine.device_config.device)),
    )


def _check_coverage(name: str, is_moe: bool, serves_experts: bool, serves_linears: bool) -> None:
    if is_moe and not serves_experts:
        raise UnservedError(name, "vLLM runs its experts outside the layer that plugins can serve")
    if not (serves_experts or serves_linears):
        raise UnservedError(name, "it has no experts, and vLLM's kernels suit its linear layers")


def _describe_experts(layer: Any) -> str:
    method = layer.quant_method
    formats = " and ".join(dict.fromkeys(map(describe, method.weights_of(layer))))
    return formats if isinstance(method.activation, Activation) else f"{formats} in steps"


def _kinds(words: list[str]) -> str:
    counts = Counter(words)
    parts = [word if len(counts) == 1 else f"{count} {word}" for word, count in counts.items()]
    return f" ({', '.join(parts)})" if parts else ""


def _describe_backend(backend: Backend) -> str:
    words = repr(backend.name), "emulated" if backend.emulated else None, backend.kernels.detail
    return ", ".join(filter(None, words))
