"""The Intel XPU backend: SYCL kernels on torch's current XPU queue."""

from moe_hal.backend import BackendSpec, hookimpl
from moe_hal_xpu import emulation, hardware, toolchain


@hookimpl
def moe_hal_backend() -> BackendSpec:
    emulator = BackendSpec(
        name="xpu",
        contract_version=1,
        device_type="cpu",
        load=emulation.load,
        probe=emulation.probe,
        build=toolchain.build_for_emulation,
    )
    return BackendSpec(
        name="xpu",
        contract_version=1,
        device_type="xpu",
        load=hardware.load,
        probe=hardware.probe,
        build=toolchain.build_for_cards,
        emulator=emulator,
    )
