"""Giving one object other attributes or methods for a while, in a way that its copies and pickles do not inherit."""

import copy
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from moe_hal.tracing import is_exporting

_ABSENT = object()


def patched(target: Any, **attributes: object) -> ExitStack:
    """Sets `attributes` on `target` until the result is closed. The result does not keep `target` alive."""
    own, reference = vars(target), weakref.ref(target)
    if isinstance(target, nn.Module) and parametrize.is_parametrized(target):  # Torch copies these without asking.
        attributes["__deepcopy__"] = lambda memo: copy_state(reference(), memo)
    before = {name: own.get(name, _ABSENT) for name in (*attributes, "__getstate__")}
    earlier = own.get("__getstate__")
    originals = before | earlier.originals if isinstance(earlier, _UnpatchedState) else before
    own.update(attributes, __getstate__=_UnpatchedState(reference, originals))

    def undo() -> None:
        if (alive := reference()) is not None:
            _restore(vars(alive), before)

    stack = ExitStack()
    stack.callback(undo)
    return stack


def is_making_a_program() -> bool:
    """An exported or traced program is a copy too, so patches stand aside while it is made."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def copy_state(target: Any, memo: dict[int, object]) -> Any:
    """What `copy.deepcopy` makes of a patched object."""
    memo[id(target)] = twin = object.__new__(type(target))
    state = _restore(dict(vars(target)), vars(target)["__getstate__"].originals)
    vars(twin).update(copy.deepcopy(state, memo))
    return twin


class _UnpatchedState:
    """Stands in for `__getstate__`, which copying and pickling look up on the object and not on its class."""

    def __init__(self, reference: Callable[[], Any], originals: dict[str, object]) -> None:
        self.reference, self.originals = reference, originals

    def __call__(self) -> dict[str, object]:
        target = self.reference()
        state = dict(getattr(type(target), "__getstate__", vars)(target))
        # What the class leaves out, such as a compiled call, stays out.
        return _restore(state, {name: original for name, original in self.originals.items() if name in state})


def _restore(attributes: dict[str, object], originals: dict[str, object]) -> dict[str, object]:
    for name, original in originals.items():
        if original is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = original
    return attributes
