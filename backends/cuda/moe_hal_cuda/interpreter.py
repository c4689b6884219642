"""Runs the kernels on CPU tensors, in Triton's interpreter.

Triton turns its interpreter on for a whole process, through a variable that it reads on import. Here it is on for
one launch at a time, so it does not matter who imported Triton first. Its arithmetic is mended for that time too: as
shipped, it computes on the bit patterns of bf16, truncates casts to it, and misreads some FP8 codes. All this takes
private names, so a self-check runs before the first kernel does.
"""

import inspect
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton

# Triton would import this during the first launch, and keep the interpreter's `static_assert` for every later compile.
import triton.compiler.code_generator
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter as stock

from moe_hal.backend import BackendUnavailableError
from moe_hal_cuda.remembered_types import remember_types
from moe_hal_cuda.target import H100, Card, Launch, Pointer

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_BUILDER = stock.interpreter_builder
# Interpreting replaces the functions of `triton.language`, for every thread.
_ONE_AT_A_TIME = threading.Lock()


class Interpreter:
    """A runner that makes the choices of `card`."""

    def __init__(self, card: Card = H100) -> None:
        self.card = card
        with _disable_current_modes():  # The backend may be loaded under a mode that makes tensors fake.
            _check_arithmetic(self)

    def prepare(self, launch: Launch) -> Launch:
        return launch._replace(arguments=_types_of(launch.arguments))

    def run(self, steps: Sequence[Launch], arguments: Iterable[tuple[Any, ...]]) -> None:
        for (kernel, grid, types, options), given in zip(steps, arguments, strict=True):
            self.launch(kernel, grid, *_typed(given, types), **options)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        sizes = (*grid, 1, 1)[:3]
        if not all(0 < size <= limit for size, limit in zip(sizes, _GRID_LIMITS, strict=True)):
            raise RuntimeError(f"a GPU would refuse the grid {grid} of {kernel.fn.__name__}")
        with _ONE_AT_A_TIME, _interpreting(assertions=bool(options.get("debug"))):
            function = _rewritten(kernel.fn)
            positional = [stock._implicit_cvt(argument) for argument in arguments]
            constants = {name: value for name, value in options.items() if name in kernel.arg_names}
            _BUILDER.set_grid_dim(*sizes)
            # Backwards, so that a kernel which relies on the order of its programs is likelier to show it.
            for program in itertools.product(*(reversed(range(size)) for size in sizes)):
                _BUILDER.set_grid_idx(*program)
                function(*positional, **constants)


def _types_of(argument: Any) -> Any:
    """What a plan's arguments lack and the interpreter needs: each tensor's dtype, and each tuple's class."""
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(_types_of, argument))
    return argument.dtype if isinstance(argument, torch.Tensor) else None


def _typed(argument: Any, types: Any) -> Any:
    if isinstance(types, tuple):
        return tuple.__new__(type(types), map(_typed, argument, types))
    return argument if types is None else Pointer(argument, types)


@contextmanager
def _interpreting(assertions: bool) -> Iterator[None]:
    # Triton patches the modules that it finds among a function's globals.
    scope = stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        scope.set_attr(triton.JITFunction, "__call__", _call_from_kernel)
        remember_types(scope)
        # Triton 3.6 converts a one-element array to an int in a way that NumPy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        options = copy(_BUILDER.options)
        vars(options).update(debug=assertions, sanitize_overflow=False)
        scope.set_attr(_BUILDER, "options", options)
        for name, mended in inspect.getmembers(_Mended, inspect.isfunction):
            scope.set_attr(_BUILDER, name, mended)
        # Overflow and NaN are ordinary values on a GPU.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            yield
    finally:
        scope.restore()


@cache
def _rewritten(function: Any) -> Any:
    return stock.InterpretedFunction(function).rewrite()


def _call_from_kernel(callee: Any, *arguments: object, **options: object) -> object:
    return _rewritten(callee.fn)(*arguments, **options)


@cache
def _fp8_values() -> Any:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()


def _widened(handle: Any) -> Any:
    """bf16 and FP8, which the interpreter holds as integers, as fp32. Any other type is left as it is."""
    if handle.dtype.scalar == tl.bfloat16:
        return stock.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if handle.dtype.scalar == tl.float8e4nv:
        return stock.TensorHandle(_fp8_values()[handle.data], tl.float32)
    return handle


def _rounded_to_bf16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return stock.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _rounded_to_fp8(values: Any) -> Any:
    """A GPU's conversion saturates."""
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return stock.TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)


class _Mended:
    """Replacements for the builder's methods of the same names."""

    @staticmethod
    def cast_impl(source: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return _rounded_to_bf16(_widened(source).data)
        if dtype.scalar == tl.float8e4nv:
            return _rounded_to_fp8(_widened(source).data)
        return stock.InterpreterBuilder.cast_impl(_BUILDER, _widened(source), dtype)

    @staticmethod
    def create_fp_to_fp(source: Any, dtype: Any, rounding: object) -> Any:
        return _Mended.cast_impl(source, dtype)

    @staticmethod
    def get_bf16(value: float) -> Any:
        return _rounded_to_bf16([value])

    @staticmethod
    def binary_op(left: Any, right: Any, operation: Any) -> Any:
        result = stock.InterpreterBuilder.binary_op(_BUILDER, _widened(left), _widened(right), operation)
        if result.data.dtype == bool:  # As shipped, a comparison keeps its operands' type, and then broadcasts as that.
            return stock.TensorHandle(result.data, tl.int1)
        return _rounded_to_bf16(result.data) if left.dtype.scalar == tl.bfloat16 else result

    @staticmethod
    def create_dot(left: Any, right: Any, total: Any, *_: object) -> Any:
        product = np.matmul(_widened(left).data, _widened(right).data, dtype=np.float32)
        return stock.TensorHandle(total.data + product, tl.float32)

    @staticmethod
    def create_assert(condition: Any, message: str) -> None:
        """For tensors on the host, the contract asks for a ValueError."""
        if not condition.data.all():
            raise ValueError(message)


@triton.jit
def _arithmetic_kernel(values: tl.tensor, codes: tl.tensor, out: tl.tensor, steps: tl.tensor) -> None:
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    rounded = tl.load(values + places).to(tl.bfloat16)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(steps):
        total = tl.dot(rounded, rounded + rounded, total)
    tl.store(out + places, total)
    tl.store(out + 256 + places, tl.load(codes + places).to(tl.float8e4nv, bitcast=True).to(tl.float32))


def _check_arithmetic(interpreter: Interpreter) -> None:
    # These round up to whole numbers, so every sum is exact.
    whole = torch.arange(256, dtype=torch.float32, device="cpu").view(16, 16)
    codes, out = whole.to(torch.uint8), whole.new_empty(2, 16, 16)
    interpreter.launch(_arithmetic_kernel, (1,), whole * (1 - 2**-11), codes, out, 2)
    expected = [4 * whole.numpy() @ whole.numpy(), _fp8_values().reshape(16, 16)]
    if not np.array_equal(out.numpy(), expected, equal_nan=True):
        raise BackendUnavailableError(
            f"the interpreter of Triton {triton.__version__} gives wrong bf16 or FP8 results; install 3.6 to 3.9"
        )
