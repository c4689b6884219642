"""Refuses a step of an optimiser that holds a replaced parameter, since the new one would never train."""

import weakref
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from moe_hal.layers.steps import Note, check_steps_with, parameters_of


@dataclass
class _Place:
    """The module that has the successors of some parameters. It may itself be replaced."""

    holder: "weakref.ref[nn.Module]"


_PLACES: "weakref.WeakKeyDictionary[nn.Module, _Place]" = weakref.WeakKeyDictionary()


class _Replaced(Note):
    """A parameter that another module shares goes on getting gradients, and so loses this note."""

    def __init__(self, parameter: Tensor, place: _Place, name: str) -> None:
        super().__init__(parameter)
        self.place, self.name = place, name


def retire(holder: nn.Module, name: str) -> None:
    """Call it just before something else takes the place of `holder`'s parameter of this name, if it has one."""
    parameter = holder._parameters.get(name)
    if parameter is not None and not parameter.is_inference():
        if earlier := _Replaced.on(parameter):
            earlier.remove()
        _Replaced(parameter, _PLACES.setdefault(holder, _Place(weakref.ref(holder))), name)
        check_steps_with(_check_current)


def retire_module(holder: nn.Module, successor: nn.Module) -> None:
    """As `retire`, for all parameters that `holder` has or had."""
    for name in holder._parameters:
        retire(holder, name)
    if place := _PLACES.pop(holder, None):
        place.holder, _PLACES[successor] = weakref.ref(successor), place


def _check_current(optimizer: Optimizer) -> None:
    parameters = parameters_of(optimizer)
    for note in filter(None, map(_Replaced.on, parameters)):
        holder = note.place.holder()
        successor = None if holder is None else holder._parameters.get(note.name)
        if successor is not None and successor.grad is not None and not any(p is successor for p in parameters):
            owner = "a dense layer's" if note.name == "weight" else "the experts'"
            raise RuntimeError(
                f"this optimiser was made before {owner} {note.name} was replaced, so the new one would never train; "
                "make it after shard_experts, dequantize, set_weights, or a load that changes their format"
            )
