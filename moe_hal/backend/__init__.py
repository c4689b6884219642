"""Everything that a backend needs from the core. docs/writing-a-backend.md shows its use."""

from moe_hal.backend.contract import (
    CONTRACT_VERSION,
    BackendSpec,
    ExpertWeights,
    Kernels,
    RouteOptions,
    SortedRoutes,
    hookimpl,
)
from moe_hal.backend.memory import empty
from moe_hal.backend.ranges import check_ids, check_offsets, check_slots, local_ids
from moe_hal.weights.formats import FORMATS
from moe_hal.weights.operand import Weight

__all__ = [
    "CONTRACT_VERSION",
    "FORMATS",
    "BackendSpec",
    "ExpertWeights",
    "Kernels",
    "RouteOptions",
    "SortedRoutes",
    "Weight",
    "check_ids",
    "check_offsets",
    "check_slots",
    "empty",
    "hookimpl",
    "local_ids",
]
