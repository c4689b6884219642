"""Argument checks that name the argument and the fix. They look at shapes, types and devices, never at values."""

from numbers import Integral, Real

import torch
from torch import Tensor

from moe_hal.backend.selection import Device, backend_for
from moe_hal.reference.formulas import sum_dtype
from moe_hal.torch_ops.library import autocasting

INT32_MAX = 2**31 - 1

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NARROW_INTEGER_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16)

# A size is None where any will do.
Sizes = tuple[int | None, ...]


def device_name(device: Device) -> str:
    """`device=` as the ops take it."""
    if device is None:
        return ""
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f"device must be a backend's name, like 'cpu', or a torch.device, but is {device!r}")
    return str(device)


def check_backend_serves(device: Device, tensor: Tensor) -> None:
    """For operators that need no kernel, and so reach no op that would check `device=`."""
    if device is not None and not torch.compiler.is_compiling():
        backend_for(device_name(device), tensor.device)


def check_count(name: str, value: int, minimum: int = 1) -> int:
    """Returns the count as a Python int, since it may be NumPy's."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an int, but is {type(value).__name__}")
    if value < minimum or value >= INT32_MAX:
        raise ValueError(f"{name} must be at least {minimum} and below {INT32_MAX}, but is {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def check_factor(name: str, value: float) -> None:
    # An op would take a tensor's value, and give it no gradient.
    if not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, but is {type(value).__name__}; to learn it, multiply the result")


def check_fits_int32(name: str, count: int, what: str) -> None:
    if count >= INT32_MAX:
        raise ValueError(f"{name} gives {count} {what}, but int32 must index them; split the batch")


def check_tensor(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor | None = None) -> None:
    """Checks that `tensor` has these sizes, which `legend` names, and lies on the device of `beside`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {legend}, but is {type(tensor).__name__}")
    check_shape(name, tensor.shape, legend, sizes)
    if beside is not None and tensor.device != beside.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the first argument is on {beside.device}; operators never move "
            f"tensors, so use {name}.to('{beside.device}')"
        )


def check_shape(name: str, shape: tuple[int, ...], legend: str, sizes: Sizes) -> None:
    matches = len(shape) == len(sizes)
    for axis, size in enumerate(sizes):
        matches = matches and (size is None or shape[axis] == size)
    if not matches:
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        known = f", here [{wanted}]" if any(size is not None for size in sizes) else ""
        raise ValueError(f"{name} must have shape {legend}{known}, but has {list(shape)}")


def check_floats(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor | None = None) -> None:
    check_tensor(name, tensor, legend, sizes, beside)
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, but is {tensor.dtype}; cast it with .to()")


def autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast does for `linear`. Torch's rule for custom ops would round routing weights and scales too."""
    device_type = tensor.device.type
    if autocasting(device_type) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def as_wide_floats(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor) -> Tensor:
    """Routing weights or a routing bias, contiguous and in the type that `beside` is summed in."""
    check_floats(name, tensor, legend, sizes, beside)
    dtype = sum_dtype(beside.dtype)
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def as_ids(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor | None = None) -> Tensor:
    """Integers of any type as contiguous int32 or int64. A value that was out of range stays out of range."""
    check_tensor(name, tensor, legend, sizes, beside)
    check_fits_int32(name, tensor.numel(), "entries")
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor.contiguous()
    if tensor.dtype in _NARROW_INTEGER_DTYPES:
        return tensor.int().contiguous()
    if tensor.dtype in (torch.uint32, torch.uint64):
        signed = tensor.long()
        return torch.where(signed < 0, torch.iinfo(torch.int64).max, signed).contiguous()
    raise TypeError(f"{name} must hold integers, but is {tensor.dtype}")


def as_indices(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor) -> Tensor:
    """Like `as_ids`, but always int32."""
    tensor = as_ids(name, tensor, legend, sizes, beside)
    return tensor if tensor.dtype == torch.int32 else tensor.clamp(-INT32_MAX, INT32_MAX).int()


def as_mask(mask: Tensor, tokens: int, beside: Tensor) -> Tensor:
    """A padding mask as contiguous bools. Attention masks usually come as integers."""
    check_tensor("mask", mask, "[T]", (tokens,), beside)
    if mask.is_floating_point():
        raise TypeError(f"mask must hold bools or integers, true for real tokens, but is {mask.dtype}")
    return mask.bool().contiguous()
