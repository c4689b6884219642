"""The one form in which every weight, dense or quantised, reaches a kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.weights.nibbles import unpack_nibbles

FORMATS = ("dense", "fp8", "int4", "mxfp4")
INT4_DEFAULT_ZERO = 8
MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Weight(NamedTuple):
    """E matrices of shape [out, in]. Every tensor here may have any strides.

    A quantised element is (code - zero) · scale. All scale shapes are reduced to one grid: the rows form `parts`
    equal runs, each cut into blocks of `block_rows` by `block_columns`, of which the last may be short. So element
    (row, column) takes the scale at

        [row // run · ceil(run / block_rows) + row % run // block_rows,  column // block_columns],  run = out / parts

    Attributes:
        format: One of `FORMATS`.
        data: [E, out, in] floats or e4m3fn codes; for int4 and mxfp4, uint8 [E, out, in/2], low nibble first.
        scale: [E, row blocks, column blocks] in fp32, bf16 or fp16; for mxfp4, uint8 exponents biased by 127.
        zeros: For int4, uint8 in the shape of `scale`; None means 8.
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

    def expert(self, index: int, dtype: torch.dtype) -> Tensor:
        """One expert's [out, in] values, computed in fp32 or wider and then given as `dtype`."""
        if self.scale is None:
            return self.data[index].to(dtype)
        exact = torch.promote_types(dtype, torch.float32)
        scale = self.scale[index]
        if self.format == "mxfp4":
            scale = scale.view(torch.float8_e8m0fnu).float()
        return (self._unscaled(index, exact) * self._spread(scale.to(exact))).to(dtype)

    def _unscaled(self, index: int, dtype: torch.dtype) -> Tensor:
        data = self.data[index]
        if self.format == "fp8":
            return data.to(dtype)
        nibbles = unpack_nibbles(data)
        if self.format == "mxfp4":
            magnitudes = torch.tensor(MXFP4_MAGNITUDES, dtype=dtype, device=data.device)
            return torch.cat((magnitudes, -magnitudes))[nibbles.int()]
        return nibbles.to(dtype) - (INT4_DEFAULT_ZERO if self.zeros is None else self._spread(self.zeros[index]))

    def _spread(self, grid: Tensor) -> Tensor:
        """Repeats one value per block into one value per element."""
        _, rows, columns = self.shape
        row_block = torch.arange(rows // self.parts, device=grid.device) // self.block_rows
        column_block = torch.arange(columns, device=grid.device) // self.block_columns
        runs = grid.reshape(self.parts, grid.shape[0] // self.parts, grid.shape[1])
        return runs[:, row_block].flatten(0, 1)[:, column_block]


def shape_of(weight: Weight) -> tuple[int, int, int]:
    """`weight.shape`, for code that is compiled: torch 2.10 cannot trace a named tuple's properties."""
    experts, rows, stored = weight.data.shape
    return experts, rows, stored * 2 if weight.format in ("int4", "mxfp4") else stored
