"""What a check is asked to do with one backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_hal.bench.presets import Layer
from moe_hal.conformance.settings import Size


@dataclass(frozen=True)
class Settings:
    """The options of `moe-hal gpu-check`.

    Attributes:
        formats: The quantised formats to time beside dense weights. None is all that the backend reads.
        select: An expression for pytest's `-k`, for the suite.
        workers: The most processes that share the card while nothing is being timed.
        job_seconds: Replaces each stage's own time limit for one job.
    """

    device: str
    folder: Path
    layer: Layer
    tokens: Sequence[int]
    formats: Sequence[str] | None = None
    peers: Sequence[str] = ()
    emulate: bool = False
    size: Size | None = None
    select: str = ""
    workers: int = 1
    job_seconds: float | None = None
