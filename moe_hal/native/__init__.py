"""For backends written in C++ or one of its dialects: a caching builder, a C ABI, and the binding to it."""

from moe_hal.native.binding import Launch, bind
from moe_hal.native.builder import Recipe, build

__all__ = ["Launch", "Recipe", "bind", "build"]
