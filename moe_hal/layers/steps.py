"""Lets moe_hal refuse a step of any torch optimiser, from notes that it has left on parameters.

A note is a gradient hook. So it hears when backward reaches its parameter, and copies and pickles leave it behind.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_Note = TypeVar("_Note", bound="Note")


class Note:
    """A fact about a parameter that holds until backward next reaches it."""

    __torch_unserializable__ = True  # Or torch would warn that a pickle lacks it.

    def __init__(self, parameter: Tensor) -> None:
        frozen = not parameter.requires_grad  # Torch takes no hook on such a one, but keeps those that it has.
        self._handle = parameter.requires_grad_().register_hook(self)
        reconnect_notes(parameter.requires_grad_(not frozen))

    @classmethod
    def on(cls: type[_Note], parameter: Tensor) -> _Note | None:
        return next((hook for hook in (parameter._backward_hooks or {}).values() if isinstance(hook, cls)), None)

    def remove(self) -> None:
        self._handle.remove()

    def __call__(self, _: Tensor) -> None:
        self.remove()


def reconnect_notes(parameter: Tensor) -> None:
    """To move a DTensor, torch swaps its insides. That leaves its hooks listed, and all later ones too, but deaf."""
    parameter._backward_hooks = parameter._backward_hooks


@functools.cache
def check_steps_with(check: Callable[[Optimizer], None]) -> None:
    """From now on, `check` runs in every step, once the gradients exist and before anything has changed."""

    def before_step(optimizer: Optimizer, arguments: Any, options: dict[str, Any]) -> Any:
        closure = options.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            return check(optimizer)

        def checked() -> Any:
            loss = closure()
            check(optimizer)
            return loss

        if "closure" in options:
            return arguments, {**options, "closure": checked}
        return (optimizer, checked, *arguments[2:]), options

    # Unlike `torch.compiler.disable`, this does not import the compiler before a step is taken.
    register_optimizer_step_pre_hook(_disable_dynamo(before_step))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
