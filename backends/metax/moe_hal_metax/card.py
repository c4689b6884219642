"""Finds MetaX's torch and SDK, and builds the kernels for a real card."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from moe_hal.backend import BackendUnavailableError, Kernels
from moe_hal.native import Recipe
from moe_hal_metax.dialect import DIALECT


class Flavour(NamedTuple):
    """One of the two editions of the SDK, which differ in their names alone."""

    language: str
    compiler: str
    runtime: str
    variables: tuple[str, ...]
    usual_root: str


MACA = Flavour("maca", "mxgpu_llvm/bin/mxcc", "mcruntime", ("MACA_PATH", "MACA_HOME", "MACA_ROOT"), "/opt/maca")
HPCC = Flavour("hpcc", "htgpu_llvm/bin/htcc", "hcruntime", ("HPCC_PATH", *MACA.variables), "/opt/hpcc")

# By the capability that MetaX's torch reports. The same C600 reports 8.7, 8.8 or 8.9, depending on the SDK.
_ARCHITECTURES = {(8, 0): "xcore1000", (8, 6): "xcore1500", **{(8, minor): "xcore1600" for minor in (7, 8, 9)}}
_USUAL_ARCHITECTURE = "xcore1000"  # For a build with no card: the C500's, which is mxcc's own default.
_OLDEST_TORCH = (2, 10)
_NVIDIA_CAPABILITY = (9, 0)


def torch_is_metax() -> bool:
    """Its versions look like 2.10.0+metax3.8.0.7, or with HPCC, 2.10.0+mars3.8.2.2."""
    return bool(re.search(r"\+(metax|mars)", torch.__version__) or getattr(torch.version, "maca", None))


def probe() -> str | None:
    """The SDK's compiler is not asked for here, since an image may hold the built kernels and no compiler."""
    if not torch_is_metax() and not _on_nvidia():
        flavour, root = _find_sdk()
        if (root / flavour.compiler).is_file():
            return (
                f"MetaX's SDK is in {root}, but torch {torch.__version__} is not their build; pip may have replaced "
                "it, so install theirs again, 2.10 or newer"
            )
        return (
            f"torch {torch.__version__} is not MetaX's build; install theirs with the MACA SDK, or set "
            "MOE_HAL_EMULATE=1 to run the kernels on the CPU"
        )
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        return f"torch {torch.__version__} is too old; install MetaX's SDK 3.8 or newer, which comes with torch 2.10"
    if not torch.cuda.is_available():
        return f"torch finds no card; check the driver with `{'nvidia-smi' if _on_nvidia() else 'mx-smi'}`"
    return None


def load() -> Kernels:
    return DIALECT.load(recipe())


def recipe() -> Recipe:
    return DIALECT.nvcc_recipe(_capabilities() or [_NVIDIA_CAPABILITY]) if _on_nvidia() else _sdk_recipe(*_find_sdk())


def _sdk_recipe(flavour: Flavour, root: Path) -> Recipe:
    """mxcc refuses many of clang's flags, so these are only ones that published builds are seen to use."""
    where = (f"--maca-path={root}",) if flavour is MACA else ()
    return DIALECT.recipe(
        compiler=(str(root / flavour.compiler),),
        flags=(
            *("-x", flavour.language, "-std=c++17", "-O3", "-fPIC"),
            f"-DMOE_DIALECT_{flavour.language.upper()}",
            f"-I{root / 'include'}",
            *where,
            *(f"--offload-arch={name}" for name in _architectures(flavour)),
        ),
        # Torch has loaded the runtime by the time that this library asks for it, so there is no rpath.
        link_flags=(*where, f"-L{root / 'lib'}", f"-l{flavour.runtime}"),
        remedy=f"install MetaX's SDK, and set {flavour.variables[0]} to its folder if that is not {flavour.usual_root}",
    )


def _find_sdk() -> tuple[Flavour, Path]:
    """The edition that torch was built for, unless only the other's compiler is to be found."""
    flavours = (HPCC, MACA) if "+mars" in torch.__version__ else (MACA, HPCC)
    places = [(flavour, _root(flavour)) for flavour in flavours]
    return next(((flavour, root) for flavour, root in places if (root / flavour.compiler).is_file()), places[0])


def _root(flavour: Flavour) -> Path:
    return Path(next(filter(None, map(os.environ.get, flavour.variables)), flavour.usual_root)).absolute()


def _architectures(flavour: Flavour) -> list[str]:
    if named := os.environ.get("MOE_HAL_METAX_ARCH"):
        return named.replace(",", " ").split()
    if flavour is HPCC:
        return []
    capabilities = _capabilities()
    # A launch that finds no image for its card would break the context, for torch too.
    if unknown := [f"{major}.{minor}" for major, minor in capabilities if (major, minor) not in _ARCHITECTURES]:
        raise BackendUnavailableError(
            f"no architecture is known for a card of capability {unknown[0]}; set MOE_HAL_METAX_ARCH to what "
            "mxcc's --offload-arch takes for it, such as xcore1600"
        )
    return sorted({_ARCHITECTURES[found] for found in capabilities} or {_USUAL_ARCHITECTURE})


def _capabilities() -> list[tuple[int, int]]:
    return sorted({torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())})


def _on_nvidia() -> bool:
    """The switch that holds these kernels to the suite on an NVIDIA card, where races are real."""
    return os.environ.get("MOE_HAL_METAX_ON_NVIDIA") == "1"
