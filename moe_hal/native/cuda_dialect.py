"""A whole backend for a GPU whose compiler takes CUDA's C++. Its vendor supplies one header, dialect.h."""

import ctypes
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from moe_hal.backend.contract import BackendSpec, Kernels
from moe_hal.native import simt
from moe_hal.native.binding import Launch, bind
from moe_hal.native.builder import Recipe, build
from moe_hal.native.matrix_units import describe_matrix_units, enable_where_right
from moe_hal.native.tilings import NativeTilings

_FOLDER = Path(__file__).parent / "csrc/cuda_dialect"
# The slowest to compile come first.
SOURCES = tuple(str(_FOLDER / f"{name}.cpp") for name in ("matrix_units", "gemm", "exports", "vector_units"))


@dataclass(frozen=True, kw_only=True)
class CudaDialect:
    """Builds and loads moe_hal's GPU kernels for one vendor's cards, for NVIDIA's, or for the emulator.

    Attributes:
        name: The backend's.
        directory: Holds the vendor's dialect.h.
        warp_size: The lanes of a warp.
        formats: The weight formats that the backend offers.
        activations: The activations that it offers.
    """

    name: str
    directory: Path
    warp_size: int
    formats: tuple[str, ...]
    activations: tuple[str, ...]

    def recipe(
        self, *, compiler: tuple[str, ...], flags: tuple[str, ...], link_flags: tuple[str, ...] = (), remedy: str
    ) -> Recipe:
        """For a compiler that takes `.cpp` files as its CUDA dialect with these flags. See `Recipe`."""
        return Recipe(
            name=f"{self.name}-{Path(compiler[0]).name}",
            directory=self.directory,
            sources=SOURCES,
            compiler=compiler,
            flags=flags,
            link_flags=link_flags,
            remedy=remedy,
        )

    def nvcc_recipe(self, capabilities: Iterable[tuple[int, int]]) -> Recipe:
        targets = tuple(f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}" for major, minor in capabilities)
        return self.recipe(
            compiler=("nvcc",),
            flags=("-x", "cu", "-std=c++17", "-O3", "-DMOE_DIALECT_CUDA", "-Xcompiler=-fPIC", *targets),
            link_flags=targets,
            remedy="put the CUDA toolkit's nvcc on PATH",
        )

    def emulator_recipe(self, options: Collection[str] = ()) -> Recipe:
        return simt.recipe(self.name, self.directory, SOURCES, options)

    def load(self, recipe: Recipe) -> Kernels:
        """The kernels for cards that torch calls `cuda`, on its current stream."""
        library = ctypes.CDLL(str(build(recipe)))
        kernels = bind(library, _launch, formats=self.formats, activations=self.activations)
        card = torch.device("cuda", torch.cuda.current_device())
        detail = f"{torch.cuda.get_device_name(card)}, built by {Path(recipe.compiler[0]).name}"
        if torch.cuda.is_current_stream_capturing():
            warnings.warn(
                "moe_hal cannot check the matrix units while a graph is captured, so it uses its slower GEMM; "
                f"call moe_hal.get_backend({self.name!r}) first",
                RuntimeWarning,
                stacklevel=1,
            )
            return _checked(replace(kernels, detail=detail), library, card, [])
        return _checked(replace(kernels, detail=detail), library, card, _cards_like(card))

    def load_emulated(self) -> Kernels:
        options = simt.chosen_options()
        library = ctypes.CDLL(str(build(self.emulator_recipe(options))))
        detail = simt.schedule(library, self.warp_size, options)
        kernels = bind(library, lambda _: Launch(), formats=self.formats, activations=self.activations, detail=detail)
        return _checked(kernels, library, torch.device("cpu"), [0])

    @property
    def emulator(self) -> BackendSpec:
        """For the `emulator` field of the vendor's `BackendSpec`."""
        return BackendSpec(name=self.name, contract_version=1, device_type="cpu", load=self.load_emulated)


def _checked(kernels: Kernels, library: ctypes.CDLL, device: torch.device, cards: list[int]) -> Kernels:
    """Turns the matrix units on for these cards, if they are right on `device`."""
    mask = sum(1 << card for card in cards)

    def switch(dtype: torch.dtype, on: bool) -> bool:
        return bool(library.moe_enable_matrix_units(dtype == torch.float16, ctypes.c_uint64(mask if on else 0)))

    enabled = enable_where_right(kernels, device, switch)
    detail = f"{kernels.detail}, {describe_matrix_units(enabled)}"
    return replace(kernels, tilings=NativeTilings(library), detail=detail)


def _cards_like(card: torch.device) -> list[int]:
    """The check vouches for one architecture. Running it on each card would make a context on each."""
    capability = torch.cuda.get_device_capability
    return [index for index in range(torch.cuda.device_count()) if capability(index) == capability(card.index)]


def _launch(device: torch.device) -> Launch:
    # What Triton and Inductor call too. The public way builds a Stream object, which costs more than a launch.
    return Launch(torch._C._cuda_getCurrentRawStream(device.index), device.index)
