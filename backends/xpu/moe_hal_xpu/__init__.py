"""The Intel XPU backend: SYCL kernels on torch's current XPU queue."""

from dataclasses import replace

from moe_hal.backend import BackendSpec, hookimpl
from moe_hal_xpu import emulation, hardware, toolchain


@hookimpl
def moe_hal_backend() -> BackendSpec:
    build = toolchain.build_library
    spec = BackendSpec(name="xpu", contract_version=1, device_type="xpu", load=hardware.load, build=build)
    emulator = replace(spec, device_type="cpu", load=emulation.load, probe=emulation.probe)
    return replace(spec, probe=hardware.probe, emulator=emulator)
