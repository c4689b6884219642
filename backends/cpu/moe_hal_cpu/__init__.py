"""The CPU backend: C++ on torch's thread pool."""

from moe_hal.backend import BackendSpec, hookimpl
from moe_hal.native import build
from moe_hal_cpu import instruction_sets, library


def _build_all() -> None:
    """An image may run on another processor than the one that built it."""
    for instruction_set in instruction_sets.buildable():
        build(library.recipe(instruction_set))


@hookimpl
def moe_hal_backend() -> BackendSpec:
    return BackendSpec(
        name="cpu",
        contract_version=1,
        device_type="cpu",
        load=lambda: library.load(instruction_sets.chosen()),
        build=_build_all,
    )
