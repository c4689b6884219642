"""Completes a backend's table of kernels, with compositions for fused ones and the reference for basic ones."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from moe_hal.backend import composed
from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS, ExpertWeights, Kernels
from moe_hal.reference import kernels as reference
from moe_hal.weights.operand import Weight

logger = logging.getLogger("moe_hal")

Kernel = Callable[..., object]
# Gets a kernel's name, its arguments, and whether the backend's own kernel took the call.
Observer = Callable[[str, tuple[object, ...], bool], object]


class Dispatcher:
    """Every kernel of the contract, for one backend.

    Attributes:
        stand_ins: How many calls of each kernel the reference has served in the backend's place.
    """

    select_topk: Kernel
    sort_routes: Kernel
    gather_rows: Kernel
    combine_rows: Kernel
    grouped_gemm: Kernel
    grouped_weight_grad: Kernel
    aux_loss: Kernel
    fused_route: Kernel
    fused_permute: Kernel
    fused_experts: Kernel
    fused_activation_grad: Kernel

    def __init__(self, backend_name: str, own: Kernels) -> None:
        self.backend_name = backend_name
        self.own = own
        self.stand_ins: Counter[str] = Counter()
        self._observer: Observer | None = None
        for name in BASIC_KERNELS:
            setattr(self, name, self._with_fallback(name, partial(self._stand_in, name)))
        for name in FUSED_KERNELS:
            setattr(self, name, self._with_fallback(name, partial(getattr(composed, name), self)))

    @contextmanager
    def observed_by(self, observer: Observer | None) -> Iterator[None]:
        """Tells `observer` of every kernel call from every thread. This is how the conformance suite gives credit."""
        previous, self._observer = self._observer, observer
        try:
            yield
        finally:
            self._observer = previous

    def _with_fallback(self, name: str, fallback: Kernel) -> Kernel:
        kernel: Kernel | None = getattr(self.own, name)

        def call(*arguments: object) -> None:
            taken = True  # A kernel that raises has taken the call.
            try:
                # A kernel's weights, if it has any, are its second argument.
                taken = kernel is not None and self._reads(arguments[1]) and kernel(*arguments) is not NotImplemented
            finally:
                if self._observer is not None:
                    self._observer(name, arguments, taken)
            if not taken:
                fallback(*arguments)

        return call

    def _reads(self, argument: object) -> bool:
        if isinstance(argument, ExpertWeights):
            return self._reads(argument.w13) and self._reads(argument.w2)
        return not isinstance(argument, Weight) or argument.format in self.own.formats

    def _stand_in(self, name: str, *arguments: object) -> None:
        if not self.stand_ins[name]:
            logger.warning(
                "moe_hal: backend %r has no %s kernel for this call, so the slower reference stands in",
                self.backend_name,
                name,
            )
        self.stand_ins[name] += 1
        getattr(reference, name)(*arguments)
