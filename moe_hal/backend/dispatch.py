"""Completes a backend's table of kernels, with compositions for fused ones and the reference for basic ones."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from moe_hal.backend import composed
from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS, ExpertWeights, Kernels
from moe_hal.reference import kernels as reference
from moe_hal.weights.operand import Weight

logger = logging.getLogger("moe_hal")

Kernel = Callable[..., object]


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
        for name in BASIC_KERNELS:
            setattr(self, name, self._with_fallback(name, partial(self._stand_in, name)))
        for name in FUSED_KERNELS:
            setattr(self, name, self._with_fallback(name, partial(getattr(composed, name), self)))

    def _with_fallback(self, name: str, fallback: Kernel) -> Kernel:
        kernel: Kernel | None = getattr(self.own, name)
        if kernel is None:
            return fallback

        def call(*arguments: object) -> None:
            # A kernel's weights, if it has any, are its second argument.
            if not self._reads(arguments[1]) or kernel(*arguments) is NotImplemented:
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
