import dataclasses
from typing import NamedTuple

from moe_hal.backend import Kernels
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.reference import KERNELS

RIGHT = Dispatcher("right", KERNELS)
BEYOND_ROUNDING = "is beyond what rounding explains"


class WrongBackend(NamedTuple):
    kernels: Kernels
    kernel: str
    caught_by: str
    message: str


WRONG_BACKENDS = {}


def wrong(kernel, *, caught_by, message, **declared):
    """Registers a backend with this function as its `kernel`. `caught_by` selects cases; `message` is a pattern."""

    def register(function):
        kernels = dataclasses.replace(KERNELS, **{kernel: function}, **declared)
        WRONG_BACKENDS[function.__name__] = WrongBackend(kernels, kernel, caught_by, message)

    return register
