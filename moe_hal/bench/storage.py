"""The ways in which a layer's weights can be stored."""

from dataclasses import dataclass

from moe_hal.bench.presets import Layer
from moe_hal.weights.formats import FORMAT_TYPES, FORMATS, MXFP4_GROUP_SIZE, NVFP4_GROUP_SIZE, WHOLE_ROW

# As a side of a block: all of a matrix's rows, or all of its columns.
ALL = WHOLE_ROW

_FP8_BLOCK = (128, 128)
_BLOCK_NAMES = {(ALL, ALL): "per tensor", (1, ALL): "per row", (ALL, 1): "per column"}


@dataclass(frozen=True)
class Storage:
    """A format, with the shape of its scales and its order in memory.

    Attributes:
        block: The rows and columns that share a scale. Dense weights have none.
        transposed: Codes and scales lie in memory as [E, in, out].
    """

    format: str = "dense"
    block: tuple[int, int] = (ALL, ALL)
    zero_points: bool = False
    transposed: bool = False

    def __str__(self) -> str:
        rows, columns = self.block
        scales = _BLOCK_NAMES.get(self.block, f"g{columns}" if rows == 1 else f"{rows}x{columns}")
        words = [scales] if self.format in ("fp8", "int8", "int4") else []
        return " ".join([self.format, *words, *["zero points"] * self.zero_points, *["transposed"] * self.transposed])

    def fits(self, layer: Layer) -> bool:
        return layer.hidden % self._width_unit == 0 and layer.width % self._width_unit == 0

    def check(self, layer: Layer) -> None:
        if not self.fits(layer):
            raise ValueError(f"{self} needs {self._width_unit} to divide both H and I, but the layer has {layer}")

    @property
    def _width_unit(self) -> int:
        if self.format in ("dense", "fp8"):
            return 1
        return FORMAT_TYPES[self.format].packing if self.block[1] == ALL else self.block[1]


def usual_storage(format: str, group_size: int = 32) -> Storage:
    """What most checkpoints in that format hold. `group_size` is for int4."""
    if format not in FORMATS:
        raise ValueError(f"a format must be one of {', '.join(FORMATS)}, but is {format!r}")
    groups = {"int8": ALL, "int4": group_size, "mxfp4": MXFP4_GROUP_SIZE, "nvfp4": NVFP4_GROUP_SIZE}
    return Storage(format, (1, groups[format]) if format in groups else _FP8_BLOCK if format == "fp8" else (ALL, ALL))
