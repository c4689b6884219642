"""Bringing a context back for a forward's share of a backward pass, in which checkpointing runs the routers again.

Autograd numbers its nodes as it makes them, so one forward's nodes are a range. It runs the highest ready node first,
so where one backward covers several forwards, they take turns.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Context = Callable[[], AbstractContextManager[object]]

# For each backward pass under way, by its id, what has been entered.
_entered: dict[int, ExitStack] = {}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def enter_in_backward(outputs: object, nodes: range, during: Context, after: Context) -> None:
    """Enters `during()` when a gradient reaches `outputs`, and `after()` once it has passed through their `nodes`.

    Both are left when that backward ends.
    """
    pending: set[int] = set()

    def begin(_: object) -> None:
        stack = _stack_of_this_backward()
        stack.enter_context(during())
        stack.callback(pending.clear)
        for number, node in _last_nodes(torch._C._current_autograd_node(), nodes).items():
            if number not in pending:
                pending.add(number)
                stack.enter_context(node.register_hook(partial(finish, number)))

    def finish(number: int, *_: object) -> None:
        pending.discard(number)
        if not pending:
            _stack_of_this_backward().enter_context(after())

    for tensor in tree_leaves(outputs):
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() in nodes:
            tensor.grad_fn.register_prehook(begin)


def _last_nodes(first: Any, nodes: range) -> dict[int, Any]:
    """By number, the nodes from which backward leaves the range. When they have run, so have all before them."""
    last, seen, waiting = {}, set(), [first]
    while waiting:
        node = waiting.pop()
        if (number := node._sequence_nr()) not in seen:
            seen.add(number)
            inside = [child for child, _ in node.next_functions if child is not None and child._sequence_nr() in nodes]
            waiting += inside
            if not inside:
                last[number] = node
    return last


def _stack_of_this_backward() -> ExitStack:
    task = torch._C._current_graph_task_id()
    if task not in _entered:
        _entered[task] = ExitStack()

        def at_end() -> None:
            leave()

        # A backward that fails drops its callbacks unrun, and the finalizer then leaves all the same.
        leave = weakref.finalize(at_end, lambda: _entered.pop(task).close())
        torch.autograd.Variable._execution_engine.queue_callback(at_end)
    return _entered[task]
