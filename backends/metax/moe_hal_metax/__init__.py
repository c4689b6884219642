"""The MetaX backend: C++ in the CUDA dialect, for MACA and HPCC."""

from moe_hal.backend import BackendSpec, hookimpl
from moe_hal.native import build
from moe_hal_metax import card
from moe_hal_metax.dialect import DIALECT


@hookimpl
def moe_hal_backend() -> BackendSpec:
    return BackendSpec(
        name="metax",
        contract_version=1,
        device_type="cuda",
        load=card.load,
        probe=card.probe,
        build=lambda: build(card.recipe()),
        aliases=("cuda",) if card.torch_is_metax() else (),
        emulator=DIALECT.emulator,
    )
