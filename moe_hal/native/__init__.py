"""For backends written in C++ or one of its dialects: a caching builder, a C ABI, and the binding to it."""

from moe_hal.native.binding import DTYPE_CODES, Launch, bind
from moe_hal.native.builder import Recipe, build

__all__ = ["DTYPE_CODES", "Launch", "Recipe", "bind", "build"]
