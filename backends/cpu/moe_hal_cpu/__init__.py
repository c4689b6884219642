"""The CPU backend: C++ on torch's thread pool."""

from moe_hal.backend import BackendSpec, Kernels, hookimpl


@hookimpl
def moe_hal_backend() -> BackendSpec:
    return BackendSpec(name="cpu", contract_version=1, device_type="cpu", load=Kernels)
