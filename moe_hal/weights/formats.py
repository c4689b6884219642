"""The quantised weight types. Each checks its tensors, and reduces its scales to the grid that kernels read."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from moe_hal.weights.operand import Weight, shape_of

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INT4_GROUP_SIZES = (32, 64, 128, 256)
MXFP4_GROUP_SIZE = 32

_Self = TypeVar("_Self", bound="QuantizedWeight")


@dataclass(frozen=True, eq=False)
class QuantizedWeight(ABC):
    """E frozen matrices of shape [out, in], held as codes and scales."""

    def __post_init__(self) -> None:
        for name, tensor in self.tensors().items():
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device}, but the codes are on {self.device}; move it there")

    @abstractmethod
    def operand(self) -> Weight:
        """This weight as kernels read it, sharing its memory."""

    @property
    def shape(self) -> torch.Size:
        """[E, out, in], counted in elements."""
        return torch.Size(shape_of(self.operand()))

    @property
    def device(self) -> torch.device:
        return self.operand().data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that make up this weight, by field name."""
        # Torch 2.10 cannot trace vars() of a dataclass.
        names: tuple[str, ...] = self.__match_args__
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [E, out, in] values."""
        operand = self.operand()
        values = torch.empty(operand.shape, dtype=dtype, device=self.device)
        for expert in range(len(values) if values.numel() else 0):
            values[expert] = operand.expert(expert, dtype)
        return values

    def to(self: _Self, device: str | torch.device) -> _Self:
        """This weight on another torch device. Codes and scales keep their types."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a quantised weight cannot be cast to {device}; use .dequantize({device})")
        return dataclasses.replace(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})


@dataclass(frozen=True, eq=False)
class Fp8Weight(QuantizedWeight):
    """code · scale, with e4m3fn codes.

    Attributes:
        codes: float8_e4m3fn [E, out, in].
        scale: Per expert, [E], [E, 1] or [E, 1, 1]; per half of the rows, [E, 2]; per row, [E, out, 1]; or with
            `block`, [E, parts · ceil(out / parts / block[0]), ceil(in / block[1])].
        block: The rows and columns that share a scale.
        parts: 2 if the blocks start afresh at row out / 2, where gate ends and up begins.
    """

    codes: Tensor
    scale: Tensor
    block: tuple[int, int] | None = None
    parts: int = 1

    def __post_init__(self) -> None:
        _check_codes("Fp8Weight: codes", self.codes, torch.float8_e4m3fn, "[E, out, in]")
        _check_scale_type("Fp8Weight: scale", self.scale, SCALE_DTYPES)
        experts, rows, columns = self.codes.shape
        if self.parts not in (1, 2) or rows % self.parts:
            raise ValueError(f"Fp8Weight: parts must be 1, or 2 with even rows, but is {self.parts} for {rows} rows")
        accepted: list[tuple[int, ...]]
        if self.block is None:
            accepted = [(experts,), (experts, 1), (experts, 1, 1), (experts, rows, 1)]
            accepted += [] if rows % 2 else [(experts, 2)]
            hint = "for a scale per block, pass block=(rows, columns)"
        else:
            if len(self.block) != 2 or min(self.block) < 1:
                raise ValueError(f"Fp8Weight: block must be two positive sizes, like (128, 128), but is {self.block}")
            row_blocks = self.parts * -(-(rows // self.parts) // self.block[0])
            accepted = [(experts, row_blocks, -(-columns // self.block[1]))]
            hint = f"that is for block={self.block} and parts={self.parts}; parts=2 starts blocks afresh half way down"
        _check_scale_shape("Fp8Weight: scale", self.scale, accepted, hint)
        super().__post_init__()

    def operand(self) -> Weight:
        if self.block is not None:
            return Weight("fp8", self.codes, self.scale, None, self.block[0], self.block[1], self.parts)
        _, rows, columns = self.codes.shape
        grid = self.scale[(..., *(None,) * (3 - self.scale.ndim))]
        return Weight("fp8", self.codes, grid, None, rows // max(grid.shape[1], 1), columns)


@dataclass(frozen=True, eq=False)
class Int4Weight(QuantizedWeight):
    """(nibble - zero) · scale, with a scale for each group of columns.

    Attributes:
        packed: uint8 [E, out, in/2], low nibble first.
        scale: [E, out, in/group], for a group of 32, 64, 128 or 256, or the whole row.
        zeros: uint8 in the shape of `scale`. Left out, every zero point is 8.
    """

    packed: Tensor
    scale: Tensor
    zeros: Tensor | None = None

    def __post_init__(self) -> None:
        _check_codes("Int4Weight: packed", self.packed, torch.uint8, "[E, out, in/2]")
        _check_scale_type("Int4Weight: scale", self.scale, SCALE_DTYPES)
        experts, rows, pairs = self.packed.shape
        groups = [2 * pairs // size for size in INT4_GROUP_SIZES if 2 * pairs % size == 0 and 2 * pairs > size]
        hint = f"a group is the whole row, or one of {INT4_GROUP_SIZES} that divides its {2 * pairs} columns"
        _check_scale_shape("Int4Weight: scale", self.scale, [(experts, rows, count) for count in [*groups, 1]], hint)
        if self.zeros is not None:
            _check_scale_type("Int4Weight: zeros", self.zeros, (torch.uint8,))
            _check_scale_shape("Int4Weight: zeros", self.zeros, [tuple(self.scale.shape)], "one for each scale")
        super().__post_init__()

    @property
    def group_size(self) -> int:
        return 2 * self.packed.shape[2] // self.scale.shape[2]

    def operand(self) -> Weight:
        return Weight("int4", self.packed, self.scale, self.zeros, 1, self.group_size)


@dataclass(frozen=True, eq=False)
class Mxfp4Weight(QuantizedWeight):
    """code · 2^(scale - 127), with e2m1 codes in groups of 32. A scale of 255 means NaN.

    Attributes:
        packed: uint8 [E, out, in/2], low nibble first. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; bit 3 is
            the sign.
        scale: uint8 [E, out, in/32].
    """

    packed: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _check_codes("Mxfp4Weight: packed", self.packed, torch.uint8, "[E, out, in/2]")
        _check_scale_type("Mxfp4Weight: scale", self.scale, (torch.uint8,))
        experts, rows, pairs = self.packed.shape
        if 2 * pairs % MXFP4_GROUP_SIZE:
            raise ValueError(f"Mxfp4Weight: rows must be a multiple of {MXFP4_GROUP_SIZE} wide, but are {2 * pairs}")
        accepted: list[tuple[int, ...]] = [(experts, rows, 2 * pairs // MXFP4_GROUP_SIZE)]
        _check_scale_shape("Mxfp4Weight: scale", self.scale, accepted, f"one for every {MXFP4_GROUP_SIZE} columns")
        super().__post_init__()

    def operand(self) -> Weight:
        return Weight("mxfp4", self.packed, self.scale, None, 1, MXFP4_GROUP_SIZE)


def _check_codes(name: str, codes: Tensor, dtype: torch.dtype, shape: str) -> None:
    _check_scale_type(name, codes, (dtype,))
    if codes.ndim != 3:
        raise ValueError(f"{name} must have shape {shape}, but has {list(codes.shape)}")


def _check_scale_type(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
    if found not in dtypes:
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, but is {found}")


def _check_scale_shape(name: str, scale: Tensor, accepted: list[tuple[int, ...]], hint: str) -> None:
    if not any(scale.shape == shape for shape in accepted):
        forms = " or ".join(str(list(shape)) for shape in accepted)
        raise ValueError(f"{name} must have shape {forms}, but has {list(scale.shape)} ({hint})")
