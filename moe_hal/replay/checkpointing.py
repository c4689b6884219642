"""Bringing a context back when checkpointing runs a router again.

The router looks for the checkpoints around it as it runs, so it does not matter what becomes of the model's outputs.
A checkpoint is of one of two kinds: an autograd function that recomputes in its backward, or a pair of saved-tensor
hooks that recomputes when a tensor is unpacked.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

Context = Callable[[], AbstractContextManager[object]]
_Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__

# For each backward pass under way, by its id, what has been entered.
_entered: dict[int, ExitStack] = {}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_recomputed_function() -> bool:
    """Whether a backward is running the forward of an autograd function, such as a compiled graph."""
    return in_backward() and bool(_running_functions())


class Checkpoints:
    """The checkpoints that begin after this object is made. An earlier one runs the code that made it again anyway."""

    def __init__(self) -> None:
        self._earlier_functions = len(_running_functions())
        with _saved_tensor_hooks() as hooks:
            self._earlier_hooks = len(hooks)

    def recompute_in(self, key: object, context: Context) -> None:
        """Makes those that are running now enter `context()` whenever they recompute, once for each `key`."""
        for node in _running_functions()[self._earlier_functions :]:
            if node is None:
                raise RuntimeError(
                    "cannot replay routes inside an autograd.Function whose forward takes no ctx, since its backward "
                    "might route afresh; open replay_routes inside that function"
                )
            if __name__ not in node.metadata:
                node.metadata[__name__] = contexts = _Contexts()
                contexts.surround(node)
            node.metadata[__name__][key] = context

        # Backward runs the latest nodes first, so if it needs what follows the router, it unpacks that first.
        with _saved_tensor_hooks() as hooks:
            for depth in range(self._earlier_hooks, len(hooks)):
                pack, unpack = hooks[depth]
                if not isinstance(unpack, _Unpack):
                    unpack = _Unpack(unpack)
                    hooks[depth] = pack, unpack
                unpack.contexts[key] = context


class _Contexts(dict[object, Context]):
    def enter(self, stack: ExitStack) -> None:
        for context in list(self.values()):
            stack.enter_context(context())

    def surround(self, node: Any) -> None:
        stack = ExitStack()
        # If the node fails, the backward's own stack closes this one.
        node.register_prehook(lambda _: self.enter(stack_of_this_backward().enter_context(stack)))
        node.register_hook(lambda *_: stack.close())


class _Unpack:
    def __init__(self, unpack: Callable[[Any], Tensor]) -> None:
        self.unpack, self.contexts = unpack, _Contexts()

    def __call__(self, packed: Any) -> Tensor:
        with ExitStack() as stack:
            self.contexts.enter(stack)
            return self.unpack(packed)


def _running_functions() -> list[Any]:
    """The nodes of the autograd functions whose forward is running, outermost first; None for one that hides it."""
    nodes: list[Any] = []
    node = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code is _APPLY:
            nodes.append(node)
            node = None
        # Reading a frame's locals keeps them alive, so modules' frames are passed by.
        elif code.co_name == "forward" and code.co_argcount and (name := code.co_varnames[0]) != "self":
            first = frame.f_locals.get(name)
            node = first if isinstance(first, BackwardCFunction) else node
        frame = frame.f_back
    return nodes[::-1]


@contextmanager
def _saved_tensor_hooks() -> Iterator[list[_Hooks]]:
    """This thread's hooks, outermost first, in a list whose changes take effect. Torch shows only the innermost."""
    autograd: Any = torch._C._autograd
    hooks: list[_Hooks] = []
    while (top := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.insert(0, top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield hooks
    finally:
        for pack, unpack in hooks:
            autograd._push_saved_tensors_default_hooks(pack, unpack)


def stack_of_this_backward() -> ExitStack:
    """It is closed when the backward ends."""
    task = torch._C._current_graph_task_id()
    if task not in _entered:
        _entered[task] = ExitStack()

        def at_end() -> None:
            leave()

        # A backward that fails drops its callbacks unrun, and the finalizer then leaves all the same.
        leave = weakref.finalize(at_end, lambda: _entered.pop(task).close())
        torch.autograd.Variable._execution_engine.queue_callback(at_end)
    return _entered[task]
