"""Timing that is fair on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

# Told what the benchmark is doing now.
Progress = Callable[[str], object]

_MAX_ROUNDS = 1000
# Longer than OpenMP's idle threads spin before they sleep.
_SETTLING_SECONDS = 0.02
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Spread:
    """The median of some samples, and their lower and upper quartiles."""

    median: float
    low: float
    high: float
    samples: int


def spread(samples: Sequence[float]) -> Spread:
    low, median, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
    return Spread(median, low, high, len(samples))


def interleave(items: Sequence[_Item], rounds: int, seconds: float = 0) -> Iterator[tuple[int, _Item]]:
    """Gives every item once a round, with the round's number, until both `rounds` and `seconds` are reached.

    Each round starts with the next item, so that going first favours none.
    """
    deadline = time.perf_counter() + seconds
    number = 0
    while number < rounds or (number < _MAX_ROUNDS and time.perf_counter() < deadline):
        for place in range(len(items)):
            yield number + 1, items[(number + place) % len(items)]
        number += 1


def settle(call: Callable[[], object], device: torch.device, expected_seconds: float) -> None:
    """Repeats a contender's call, untimed, until its threads are awake and the last contender's have stopped spinning.

    Without this, a library with a thread pool of its own seems up to twice as slow on a short call.
    """
    deadline = time.perf_counter() + _SETTLING_SECONDS
    while expected_seconds < 10 * _SETTLING_SECONDS and time.perf_counter() < deadline:
        call()
        _synchronize(device)


def time_call(call: Callable[[], object], device: torch.device) -> float:
    """The seconds from an idle device until it has finished the call's work."""
    _synchronize(device)
    started = time.perf_counter()
    call()
    _synchronize(device)
    return time.perf_counter() - started


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
