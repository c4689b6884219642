"""The conformance suite, which holds every backend to the same answers. `moe-hal conform` runs it.

`cases/` has the tests and `kit/` what they are written with. `runner.run` is the way in; it needs pytest, which
importing this package does not.
"""

from moe_hal.conformance.settings import Settings, Size

__all__ = ["Settings", "Size"]
