"""The speeds that we aim for on an H100, for a Qwen3-30B-A3B layer. Missing one does not fail the check."""

from collections.abc import Callable
from typing import NamedTuple

from moe_hal.bench.presets import PRESETS
from moe_hal.gpu_check.cells import Cell
from moe_hal.gpu_check.log import Result

LAYER = PRESETS["qwen3-30b-a3b"]


def microseconds(timing: Result) -> float:
    return float(1e6 * timing["call_seconds"]["median"])


def teraflops(timing: Result) -> float:
    return float(timing["flops"] / microseconds(timing) / 1e6)


def percent_of_copy(timing: Result) -> float:
    return float(100 * timing["weight_bytes"] / timing["call_seconds"]["median"] / timing["copy_bandwidth"])


class Goal(NamedTuple):
    """`figure` of the cell's timing under graph replay should reach `bound`, or with `is_ceiling` stay under it."""

    cell: Cell
    figure: Callable[[Result], float]
    bound: float
    unit: str
    is_ceiling: bool = False

    def is_met(self, timing: Result) -> bool:
        return self.figure(timing) <= self.bound if self.is_ceiling else self.figure(timing) >= self.bound


GOALS = (
    Goal(Cell(8192), teraflops, 550, "TFLOP/s"),
    Goal(Cell(8192, "fp8", quantize_activations=True), teraflops, 900, "TFLOP/s"),
    Goal(Cell(64), percent_of_copy, 85, "% of copy bandwidth"),
    Goal(Cell(1), microseconds, 45, "µs", is_ceiling=True),
    Goal(Cell(1, routed=True), microseconds, 45, "µs", is_ceiling=True),
)
