"""For backends written in C++ or one of its dialects: a caching builder, a C ABI and its binding, and GPU kernels."""

from moe_hal.native.binding import DTYPE_CODES, Launch, bind
from moe_hal.native.builder import Recipe, build, cache_directory
from moe_hal.native.cuda_dialect import CudaDialect
from moe_hal.native.matrix_units import Trial, describe_matrix_units, enable_where_right, exact_products
from moe_hal.native.tilings import NativeTilings

__all__ = [
    "DTYPE_CODES",
    "CudaDialect",
    "Launch",
    "NativeTilings",
    "Recipe",
    "Trial",
    "bind",
    "build",
    "cache_directory",
    "describe_matrix_units",
    "enable_where_right",
    "exact_products",
]
