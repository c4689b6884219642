"""The one form in which every weight, dense or quantised, reaches a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from moe_hal.weights.formats import QuantizedWeight

# Each descriptor enters itself here, under its format's name.
FORMAT_TYPES: dict[str, type[QuantizedWeight]] = {}

# Block rows, block columns and parts.
Blocks = tuple[int, int, int]
# A schema takes no named tuple, so a weight reaches an op as its data, scale, extra tensor, format and blocks.
WeightArguments = tuple[Tensor, Tensor | None, Tensor | None, str, Blocks]


class Weight(NamedTuple):
    """E matrices of shape [out, in]. Every tensor here may have any strides.

    A quantised element is (code - zero) · scale. All scale shapes are reduced to one grid: the rows form `parts`
    equal runs, each cut into blocks of `block_rows` by `block_columns`, of which the last may be short. So element
    (row, column) takes the scale at

        [row // run · ceil(run / block_rows) + row % run // block_rows,  column // block_columns],  run = out / parts

    Attributes:
        format: `"dense"`, or a name that `quantize` takes.
        data: [E, out, in] floats, or e4m3fn or int8 codes; for 4-bit codes, uint8 [E, out, in/2], low nibble first.
        scale: [E, row blocks, column blocks] in fp32, bf16 or fp16; for mxfp4, uint8 exponents biased by 127; for
            nvfp4, e4m3fn.
        zeros: For int4, uint8 in the shape of `scale`; None means 8. nvfp4 has no zero points, and its `factor`
            travels in their place.
    """

    format: str
    data: Tensor
    scale: Tensor | None = None
    zeros: Tensor | None = None
    block_rows: int = 0
    block_columns: int = 0
    parts: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """E, out and in, counted in elements."""
        return shape_of(self)

    @property
    def factor(self) -> Tensor | None:
        """For nvfp4, what multiplies every element besides: fp32 [E], or [E, 2] for each half of the rows."""
        return None if self.zeros is None or FORMAT_TYPES[self.format].extra != "factor" else self.zeros

    @property
    def quantize_activations(self) -> bool:
        """Whether the rows that meet this weight may be rounded to 8 bits, as `moe_hal.reference.kernels` specifies.

        It is true only in a forward pass, and for a format in the backend's `Kernels.quantizes_activations`.
        """
        return False

    def expert(self, index: int, dtype: torch.dtype) -> Tensor:
        """One expert's [out, in] values, computed in fp32 or wider and then given as `dtype`."""
        if self.scale is None:
            return self.data[index].to(dtype)
        descriptor = FORMAT_TYPES[self.format]
        codes, scale = descriptor.decode(self.data[index], self.scale[index], torch.promote_types(dtype, torch.float32))
        if self.factor is not None:
            runs: Tensor = (codes * self._spread(scale)).unflatten(0, (self.factor[index].numel(), -1))
            return (runs * self.factor[index].reshape(-1, 1, 1)).flatten(0, 1).to(dtype)
        if self.zeros is not None or descriptor.default_zero:
            codes = codes - (descriptor.default_zero if self.zeros is None else self._spread(self.zeros[index]))
        return (codes * self._spread(scale)).to(dtype)

    def _spread(self, grid: Tensor) -> Tensor:
        """Repeats one value per block into one value per element."""
        _, rows, columns = self.shape
        row_block = torch.arange(rows // self.parts, device=grid.device) // self.block_rows
        column_block = torch.arange(columns, device=grid.device) // self.block_columns
        runs = grid.reshape(self.parts, grid.shape[0] // self.parts, grid.shape[1])
        return runs[:, row_block].flatten(0, 1)[:, column_block]


class WeightForRoundedRows(Weight):
    """A `Weight` that carries the permission. That is no field, since a kernel may unpack the seven."""

    __slots__ = ()

    @property
    def quantize_activations(self) -> bool:
        return True


def shape_of(weight: Weight) -> tuple[int, int, int]:
    """`weight.shape`, for code that is compiled: torch 2.10 cannot trace a named tuple's properties."""
    experts, rows, stored = weight.data.shape
    return experts, rows, stored if weight.format == "dense" else stored * FORMAT_TYPES[weight.format].packing
