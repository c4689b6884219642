"""Everything that a backend needs from the core. docs/writing-a-backend.md shows its use."""

from moe_hal.backend.composed import empty_routes
from moe_hal.backend.contract import (
    CONTRACT_VERSION,
    FORMATS,
    BackendSpec,
    ExpertWeights,
    Kernels,
    PlannedKernel,
    RouteOptions,
    hookimpl,
    leaves_of,
)
from moe_hal.backend.memory import empty, scratch_allocator
from moe_hal.errors import BackendUnavailableError
from moe_hal.options import Activation, Groups
from moe_hal.reference.kernels import SortedRoutes
from moe_hal.reference.ranges import check_ids, check_offsets, check_slots, local_ids
from moe_hal.weights.lora import Lora
from moe_hal.weights.operand import Weight

__all__ = [
    "CONTRACT_VERSION",
    "FORMATS",
    "Activation",
    "BackendSpec",
    "BackendUnavailableError",
    "ExpertWeights",
    "Groups",
    "Kernels",
    "Lora",
    "PlannedKernel",
    "RouteOptions",
    "SortedRoutes",
    "Weight",
    "check_ids",
    "check_offsets",
    "check_slots",
    "empty",
    "empty_routes",
    "hookimpl",
    "leaves_of",
    "local_ids",
    "scratch_allocator",
]
