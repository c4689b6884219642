"""Where kernels run. Host code sees only this, so it makes the same choices for a GPU and for the interpreter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

# The options for every kernel. Triton 3.10 stops fusing a multiply and an add unless it is asked to.
COMPILER_OPTIONS = {"enable_fp_fusion": True}
# The options for a kernel that checks indices. Triton drops `device_assert` unless `debug` is set, and `debug` would
# also add a check to every integer operation.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}
# The hardware's limit. Given none, ptxas spills from some kernels to make room for one more program.
ALL_REGISTERS = {"maxnreg": 255}
# Kernels count routes and rows in 32 bits, and a loop may step twice their number past its end. More are declined.
MOST_ROWS = 2**29


class Card(NamedTuple):
    """What the choice of tiles depends on.

    Attributes:
        capability: 90 for sm_90.
        shared_bytes: The most shared memory that one program may have.
        multiprocessors: How many SMs it has.
    """

    capability: int
    shared_bytes: int
    multiprocessors: int

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def multiplies_from_shared(self) -> bool:
        """Whether tensor cores read their operands from shared memory (wgmma, tcgen05), which TMA can fill."""
        return self.capability // 10 in (9, 10)


H100 = Card(90, 227 * 1024, 132)


class Target(Protocol):
    """What a host function launches on. The function runs once for each signature, and its launches are replayed.

    Its tensors are on the meta device, with the real ones' shapes, strides, types and alignment. So it may take views
    of them, but must leave all work, even a fill, to its launches. Whoever changes anything else that it reads, apart
    from torch's TF32 setting, must call `plans.forget_plans`.
    """

    card: Card

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Dirty, contiguous and aligned scratch, which lasts for one call."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        """Asks for `kernel[grid](*arguments, **options)`. Tensors and descriptors go among the `arguments`."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Runner(Protocol):
    """What runs plans: a GPU, or the interpreter."""

    card: Card

    def prepare(self, launch: Launch) -> Any:
        """A step for `run`. It must keep none of the launch's tensors."""

    def run(self, steps: Sequence[Any], arguments: Iterable[tuple[Any, ...]]) -> None:
        """Runs the steps in order. In their arguments a tensor is an address, and a named tuple may be a plain one."""


@dataclass(slots=True)
class Pointer:
    """As much of a tensor as Triton reads when it launches."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def ceil_div(count: int, size: int) -> int:
    """`triton.cdiv` is callable from kernels too, which makes it many times slower on the host."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
