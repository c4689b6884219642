"""What would be lost or made wrong if the experts of a model were given new parameters."""

from collections.abc import Container

from torch import nn

from moe_hal.layers.steps import Note


def old_gradient(model: nn.Module) -> str | None:
    """Nothing tells whether it is this rank's part or the sum."""
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and not parameter.is_meta and parameter.grad.any():
            return f"{name} has a gradient from before sharding; take its step or drop it, and call zero_grad() first"
    return None


def has_parameter_hooks(experts: nn.Module) -> bool:
    return any(
        getattr(parameter, "_post_accumulate_grad_hooks", None)
        or not all(isinstance(hook, Note) for hook in (parameter._backward_hooks or {}).values())
        for parameter in experts.parameters()
    )


def check_untied(model: nn.Module, experts_ids: Container[int]) -> None:
    """Each holder of a tied parameter would get its own part of it, and training would move them apart."""
    first_holders: dict[int, tuple[str, nn.Module]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            first, holder = first_holders.setdefault(id(parameter), (name, module))
            if holder is not module and (id(holder) in experts_ids or id(module) in experts_ids):
                raise ValueError(
                    f"{name} is tied to {first}, and sharding would untie them; give the layers one experts module, "
                    "or tie the parameters afterwards"
                )
