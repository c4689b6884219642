"""What a run of the suite is asked to do."""

import shlex
from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class Size(str, Enum):
    """How large a case is. A run takes the cases of its own size and below."""

    SMALL = "small"
    STANDARD = "standard"
    HUGE = "huge"

    def includes(self, other: "Size") -> bool:
        return list(Size).index(other) <= list(Size).index(self)


@dataclass(frozen=True)
class Settings:
    """The options of `moe-hal conform`. None of them reaches a bound.

    Attributes:
        emulate: Insist that the backend is emulated. `MOE_HAL_EMULATE=1` is what makes it so.
        size: Left out, it is small under emulation and otherwise standard.
        select: An expression for pytest's `-k`.
        complete: Fail if the reference stands in for a kernel, or a float type is not served.
    """

    device: str
    emulate: bool = False
    size: Size | None = None
    select: str = ""
    exit_first: bool = False
    complete: bool = False
    report: Path | None = None

    def command_for(self, case: str) -> str:
        """The command that runs one case again."""
        emulate = ["--emulate"] if self.emulate else []
        size = [] if self.size is None else ["--size", self.size.value]
        return shlex.join(["moe-hal", "conform", "--device", self.device, *emulate, *size, "-k", case])
