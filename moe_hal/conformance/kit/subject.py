"""The backend under test, and the oracle that it is compared with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytest
import torch
from torch import Tensor

from moe_hal.backend.memory import allocating_with
from moe_hal.backend.selection import Backend
from moe_hal.conformance.kit import isolation
from moe_hal.conformance.kit.bounds import assert_same_bits
from moe_hal.conformance.kit.calls import KernelCall, describe_call
from moe_hal.conformance.kit.fences import FINITE_DIRT, NAN_DIRT, Fences, check_written
from moe_hal.conformance.kit.inputs import Arguments, dtype_name
from moe_hal.conformance.kit.trees import map_floats, map_tensors, named_tensors

# A public operator, or any function that takes keyword arguments and `device=` as they do.
Operator = Callable[..., Any]


class Subject:
    """Cases make their inputs on the CPU, and get their results there.

    Attributes:
        name: What to pass as `device=`.
        repeats: Whether `run` makes each call twice. Emulators are too slow for that, except where a case asks.
        stood_in: Whether the reference has served a kernel call in this case so far.
    """

    def __init__(self, name: str, backend: Backend, record: Callable[[KernelCall], object]) -> None:
        self.name, self.backend, self.device = name, backend, backend.device
        self.repeats = not backend.emulated
        self.stood_in = False
        self._record = record

    def run(self, operator: Operator, **arguments: Any) -> Any:
        """Calls the backend, and checks what every call promises.

        Inputs are unchanged, nothing is written outside an output or scratch, every output element is written, and
        a second call on differently dirtied memory gives the same bits.
        """
        self._require_first(arguments)
        results = self._fenced(operator, arguments, NAN_DIRT)
        for name, result in named_tensors(results, "result").items():
            check_written(name, result)
        if self.repeats:
            assert_same_bits(self._fenced(operator, arguments, FINITE_DIRT), results, "two runs on one input")
        return results

    def oracle(self, operator: Operator, **arguments: Any) -> Any:
        """The same call on the reference, in float64 on the CPU. It never rounds activations."""
        arguments.pop("quantize_activations", None)
        with self.unwatched():
            return operator(**map_floats(Tensor.double, arguments), device="reference")

    def rejects(self, operator: Operator, naming: str, **arguments: Any) -> None:
        """Checks that a bad index is refused: on the host by a ValueError that has `naming`, else by an assertion."""
        self._require_first(arguments)
        if self.device.type != "cpu":
            isolation.expect_assertion(self.name, operator, arguments, self._note)
            return
        with self._fences(arguments, NAN_DIRT) as placed:
            try:
                operator(**placed, device=self.name)
            except ValueError as error:
                message = str(error)
            else:
                raise AssertionError(f"a bad value in {naming} passed quietly; it must raise ValueError")
        assert naming in message, f"the error must name {naming}, but says: {message}"

    def place(self, arguments: Arguments) -> Arguments:
        """Plain copies on the device, for a case that calls the backend by itself."""
        self._require_first(arguments)
        placed: Arguments = map_tensors(lambda _, tensor: tensor.to(self.device, copy=True), arguments)
        return placed

    def require(self, dtype: torch.dtype | None) -> None:
        """Skips the case if the backend does not serve this float type."""
        if dtype is not None and dtype.is_floating_point and dtype not in self.backend.kernels.dtypes:
            pytest.skip(f"the backend does not serve {dtype_name(dtype)}")

    def require_rounding(self, format: str) -> None:
        """Skips a case of `quantize_activations` if the permission would not reach the backend."""
        if format not in self.backend.kernels.quantizes_activations:
            pytest.skip(f"the backend keeps float activations for {format}")

    def watched(self) -> AbstractContextManager[None]:
        """Records every kernel call."""
        return self.backend.dispatcher.observed_by(lambda *call: self._note(describe_call(*call)))

    def unwatched(self) -> AbstractContextManager[None]:
        """For the oracle's calls, which would count twice when the backend under test is the reference."""
        return self.backend.dispatcher.observed_by(None)

    def _note(self, call: KernelCall) -> None:
        self.stood_in |= call.stood_in
        self._record(call)

    def _require_first(self, arguments: Arguments) -> None:
        self.require(next(iter(named_tensors(arguments).values())).dtype)

    def _fenced(self, operator: Operator, arguments: Arguments, dirt: int) -> Any:
        with self._fences(arguments, dirt) as placed:
            return on_cpu(operator(**placed, device=self.name))

    @contextmanager
    def _fences(self, arguments: Arguments, dirt: int) -> Iterator[Arguments]:
        fences = Fences(dirt)
        with allocating_with(fences.empty):
            yield map_tensors(lambda name, tensor: fences.place(name, tensor, self.device), arguments)
        fences.check()


def on_cpu(results: Any) -> Any:
    return map_tensors(lambda _, tensor: tensor.detach().cpu(), results)
