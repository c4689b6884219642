"""Reads other libraries' quantised checkpoints, a matrix or a stack at a time. It needs no model library.

`read_settings` takes a `quantization_config`, and `find_matrices` the tensors' names, so both work before any weight is
fetched. `read_matrix` then converts one matrix, and `read_stack` one of a layer's two weights.
"""

from moe_hal.weights.foreign.layouts import StoredMatrix, find_matrices
from moe_hal.weights.foreign.reading import read_floats, read_matrix
from moe_hal.weights.foreign.schemes import Settings
from moe_hal.weights.foreign.settings import read_settings
from moe_hal.weights.foreign.stacks import Stack, read_stack

__all__ = [
    "Settings",
    "Stack",
    "StoredMatrix",
    "find_matrices",
    "read_floats",
    "read_matrix",
    "read_settings",
    "read_stack",
]
