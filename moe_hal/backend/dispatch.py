"""Completes a backend's table of kernels, with compositions for fused ones and the reference for basic ones."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from moe_hal.backend import composed
from moe_hal.backend.contract import (
    BASIC_KERNELS,
    FUSED_KERNELS,
    CompleteKernels,
    Kernel,
    Kernels,
    Launcher,
    PlannedKernel,
)
from moe_hal.options import Activation
from moe_hal.reference import kernels as reference
from moe_hal.weights.operand import Weight

logger = logging.getLogger("moe_hal")

# Gets a kernel's name, its arguments, and whether the backend's own kernel took the call.
Observer = Callable[[str, tuple[object, ...], bool], object]


class Dispatcher(CompleteKernels):
    """Every kernel of the contract, for one backend.

    Attributes:
        stand_ins: How many calls of each kernel the reference has served in the backend's place.
    """

    def __init__(self, backend_name: str, own: Kernels) -> None:
        self.backend_name = backend_name
        self.own = own
        self.stand_ins: Counter[str] = Counter()
        self.observer: Observer | None = None
        for name in BASIC_KERNELS:
            setattr(self, name, self._with_fallback(name, partial(self._stand_in, name)))
        for name in FUSED_KERNELS:
            setattr(self, name, self._with_fallback(name, partial(getattr(composed, name), self)))

    @contextmanager
    def observed_by(self, observer: Observer | None) -> Iterator[None]:
        """Tells `observer` of every kernel call from every thread. This is how the conformance suite gives credit."""
        previous, self.observer = self.observer, observer
        try:
            yield
        finally:
            self.observer = previous

    def with_declared_rounding(self, argument: Any) -> Any:
        """Takes the permission to round activations from each weight for whose format the backend keeps floats."""
        if isinstance(argument, Weight):
            return argument if argument.format in self.own.quantizes_activations else Weight._make(argument)
        if isinstance(argument, tuple):
            return tuple.__new__(type(argument), map(self.with_declared_rounding, argument))
        return argument

    def planned(self, name: str, arguments: tuple[object, ...]) -> PlannedKernel | None:
        """The backend's own kernel for these arguments, if it plans."""
        kernel = getattr(self.own, name)
        return kernel if isinstance(kernel, PlannedKernel) and self._declares(arguments) else None

    def launch_observed(self, name: str, arguments: tuple[object, ...], launch: Launcher, at: tuple[int, ...]) -> bool:
        """Says whether the launcher took the call, and if so tells the observer."""
        taken = True
        try:
            taken = launch is not NotImplemented and launch(at) is not NotImplemented
        finally:
            if taken and self.observer is not None:
                self.observer(name, arguments, taken)
        return taken

    def _with_fallback(self, name: str, fallback: Kernel) -> Kernel:
        kernel: Kernel | None = getattr(self.own, name)

        def call(*arguments: object) -> None:
            taken = True  # A kernel that raises has taken the call.
            try:
                taken = kernel is not None and self._declares(arguments) and kernel(*arguments) is not NotImplemented
            finally:
                if self.observer is not None:
                    self.observer(name, arguments, taken)
            if not taken:
                fallback(*arguments)

        return call

    def _declares(self, argument: object) -> bool:
        """Whether the backend lists every format and activation in this argument."""
        if isinstance(argument, Weight):
            return argument.format in self.own.formats
        if isinstance(argument, tuple):
            return all(map(self._declares, argument))
        return not isinstance(argument, Activation) or argument.name in self.own.activations

    def _stand_in(self, name: str, *arguments: object) -> None:
        if not self.stand_ins[name]:
            logger.warning(
                "moe_hal: backend %r has no %s kernel for this call, so the slower reference stands in",
                self.backend_name,
                name,
            )
        self.stand_ins[name] += 1
        getattr(reference, name)(*arguments)
