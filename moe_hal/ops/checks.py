"""Argument checks that name the argument and the fix. They look at shapes, types and devices, never at values."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.reference.formulas import sum_dtype
from moe_hal.storage import check_storage

INT32_MAX = 2**31 - 1

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NARROW_INTEGER_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)
_WIDE_INTEGER_DTYPES = (torch.uint32, torch.uint64, torch.int64)

# A size is None where any will do.
Sizes = tuple[int | None, ...]


@dataclass(frozen=True)
class Cast:
    """An argument that a kernel needs contiguous and in `dtype`. Checks only note this, and so compute nothing.

    With `make`, the kernel gets that view of it.
    """

    name: str
    tensor: Tensor
    dtype: torch.dtype
    make: Callable[[Tensor], Tensor] | None = None

    def value(self) -> Tensor:
        check_storage(self.name, self.tensor)
        return convert(self.tensor, self.dtype)


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, contiguous and in `dtype`. An index that was out of range stays out of range."""
    if tensor.dtype == torch.uint64 and dtype != torch.bool:
        signed = tensor.long()
        tensor = torch.where(signed < 0, torch.iinfo(torch.int64).max, signed)
    if dtype == torch.int32 and tensor.dtype in _WIDE_INTEGER_DTYPES:
        tensor = tensor.long().clamp(-INT32_MAX, INT32_MAX)
    return tensor.to(dtype=dtype).contiguous()


def autocast(name: str, tensor: Any) -> Any:
    """Casts as autocast does for `linear`. Torch's rule for custom ops would round routing weights and scales too."""
    if isinstance(tensor, Tensor) and tensor.dtype in _FLOAT_DTYPES[:3] and autocasting(tensor.device.type):
        check_storage(name, tensor)
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def autocasting(device_type: str) -> bool:
    return device_type not in ("meta", "lazy") and torch.is_autocast_enabled(device_type)


def device_name(device: Device) -> str:
    """`device=` as the ops take it."""
    if device is None:
        return ""
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f"device must be a backend's name, like 'cpu', or a torch.device, but is {device!r}")
    return str(device)


def check_count(name: str, value: int, minimum: int = 1) -> int:
    """Returns the count as a Python int, since it may be NumPy's."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an int, but is {type(value).__name__}")
    if not isinstance(value, torch.SymInt) and not minimum <= value < INT32_MAX:
        raise ValueError(f"{name} must be at least {minimum} and below {INT32_MAX}, but is {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def check_factor(name: str, value: float) -> float:
    # An op would take a tensor's value, and give it no gradient.
    if not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, but is {type(value).__name__}; to learn it, multiply the result")
    return value if isinstance(value, torch.SymFloat) else float(value)


def check_flag(name: str, value: bool) -> bool:
    # "false" and "int8" would both count as true.
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {value!r}")
    return value


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
    return value


def check_fits_int32(name: str, count: int, what: str) -> None:
    # A symbolic count is checked when the program runs. Asking now would bound an exported program's dimension.
    if not isinstance(count, torch.SymInt) and count >= INT32_MAX:
        raise ValueError(f"{name} gives {count} {what}, but int32 must index them; split the batch")


def check_tensor(name: str, tensor: Any, legend: str, sizes: Sizes | None, beside: Tensor | None = None) -> None:
    """Checks that `tensor` has these sizes, which `legend` names, and lies on the device of `beside`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {legend}, but is {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        found, remedy = ("nested", "values()") if tensor.is_nested else (tensor.layout, "to_dense()")
        raise TypeError(f"{name} must be a dense tensor of shape {legend}, but is {found}; pass {name}.{remedy}")
    if sizes is not None:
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


def check_floats(
    name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor | None = None, *, same_type: bool = False
) -> None:
    check_tensor(name, tensor, legend, sizes, beside)
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, but is {tensor.dtype}; cast it with .to()")
    if same_type and beside is not None and tensor.dtype != beside.dtype:
        raise TypeError(
            f"{name} is {tensor.dtype}, but the input is {beside.dtype}; cast one to the other, or use autocast"
        )


def as_wide_floats(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor) -> Cast:
    """Routing weights or a routing bias, in the type that `beside` is summed in."""
    check_floats(name, tensor, legend, sizes, beside)
    return Cast(name, tensor, sum_dtype(beside.dtype))


def as_ids(name: str, tensor: Tensor, legend: str, sizes: Sizes | None, beside: Tensor | None = None) -> Cast:
    """Integers of any type as int32 or int64."""
    check_tensor(name, tensor, legend, sizes, beside)
    check_fits_int32(name, tensor.numel(), "entries")
    if tensor.dtype not in _NARROW_INTEGER_DTYPES + _WIDE_INTEGER_DTYPES:
        raise TypeError(f"{name} must hold integers, but is {tensor.dtype}")
    return Cast(name, tensor, torch.int64 if tensor.dtype in _WIDE_INTEGER_DTYPES else torch.int32)


def as_indices(name: str, tensor: Tensor, legend: str, sizes: Sizes, beside: Tensor) -> Cast:
    """Like `as_ids`, but always int32."""
    return Cast(name, as_ids(name, tensor, legend, sizes, beside).tensor, torch.int32)


def as_expert_map(expert_map: Tensor | None, beside: Tensor) -> Cast | None:
    return None if expert_map is None else as_indices("expert_map", expert_map, "[global E]", (None,), beside)


def as_mask(mask: Tensor, tokens: int, beside: Tensor) -> Cast:
    """A padding mask as bools. Attention masks usually come as integers."""
    check_tensor("mask", mask, "[T]", (tokens,), beside)
    if mask.is_floating_point():
        raise TypeError(f"mask must hold bools or integers, true for real tokens, but is {mask.dtype}")
    return Cast("mask", mask, torch.bool)
