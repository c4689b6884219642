"""Runs a model on an accelerator, with its experts in host memory."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered, experts_modules
from moe_hal.layers import cpu_experts
from moe_hal.layers.cpu_experts import Layers, TorchDevice
from moe_hal.layers.host import is_on_host


def keep_experts_on_cpu(model: Any, device: TorchDevice, layers: Layers = None) -> Any:
    """`model.to(device)`, but routed experts stay in host memory and run on our CPU kernels. It returns the model.

    Only activations cross. The experts stay through later moves, and follow casts. Another call replaces this one's
    choice. moe_hal runs the other layers' experts too.

    Args:
        model: A `PreTrainedModel`, or a `PeftModel` around one. Load it on the CPU.
        device: A torch device. None leaves the rest of the model where it is.
        layers: Left out, all. A count means the first so many, as llama.cpp's `--n-cpu-moe` does; or give their
            numbers, as in `model.layers.3`. Layers with no experts count too.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, but is {type(model).__name__}")
    if not (experts := {*experts_modules(base), *cpu_experts.routed_experts(base)}):
        raise ValueError(f"{type(base).__name__} has no experts that moe_hal can serve")
    chosen = cpu_experts.choose(model, experts, device, layers)
    ensure_registered()
    base.set_experts_implementation(IMPLEMENTATION)
    cpu_experts.place(model, experts, chosen, device)
    return model


def count_on_cpu(model: nn.Module) -> tuple[int, int]:
    """How many layers' experts are kept on the CPU, and how many layers have experts."""
    experts = experts_modules(model)
    layers = [(cpu_experts.layer_number(path), module) for path, module in model.named_modules() if module in experts]
    return len({number for number, module in layers if is_on_host(module)}), len(dict(layers))
