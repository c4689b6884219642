"""Whether torch is turning the running code into a program."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_exporting() -> bool:
    """In torch 2.10, `torch.compiler.is_exporting` also says yes under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_traced() -> bool:
    """Whether a tensor that is made now may be a tracer's, and so must not be kept."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
