"""Backends that are the reference but for one realistic fault each. The suite must reject every one."""

from wrong_backends import arithmetic, extremes, indexing, integers, memory, ranges, routing  # noqa: F401
from wrong_backends.registry import WRONG_BACKENDS

__all__ = ["WRONG_BACKENDS"]
