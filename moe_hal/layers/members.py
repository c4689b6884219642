"""Reading a module's parts on the hot path."""

from typing import Any

from torch import nn


def member(module: nn.Module, name: str) -> Any:
    """`getattr`, which for a parameter or a child first raises and catches an error, and so takes ten times as long."""
    if name in module._parameters:
        return module._parameters[name]
    return module._modules[name] if name in module._modules else getattr(module, name)
