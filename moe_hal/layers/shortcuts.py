"""Quicker forms of torch calls, which together cost more than a layer's kernels when it decodes."""

from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C import _are_functorch_transforms_active
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from moe_hal.ops.op import watched


def member(module: nn.Module, name: str) -> Any:
    """`getattr`, which for a parameter or a child first raises and catches an error, and so takes ten times as long."""
    if name in module._parameters:
        return module._parameters[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


def is_unseen(tensor: Tensor, router: nn.Module, experts: nn.Module) -> bool:
    """Whether the tensor is contiguous, and no gradient, mode or hook could see it pass through these modules."""
    if is_dynamo_compiling() or is_grad_enabled() or type(tensor) is not Tensor:
        return False
    if _global_forward_hooks or _global_forward_pre_hooks or watched() or _are_functorch_transforms_active():
        return False
    for part in (router, experts):
        if part._forward_hooks or part._forward_pre_hooks or part._compiled_call_impl or "forward" in part.__dict__:
            return False
    return (tensor.is_cpu or tensor.is_cuda or tensor.is_xpu) and tensor.is_contiguous()


def alias(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Inductor's `as_strided`, which skips the dispatcher and makes no view."""
    return _reinterpret_tensor(tensor, shape, strides, 0)  # type: ignore[no-any-return]
