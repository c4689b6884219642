"""What every format's descriptor says. The rest of the core has no branch on a format."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from moe_hal.storage import check_storage
from moe_hal.weights.casts import float8_as_bytes
from moe_hal.weights.operand import FORMAT_TYPES, Blocks, Weight, WeightArguments
from moe_hal.weights.rounding import Rounded

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WHOLE_ROW = -1

_Self = TypeVar("_Self", bound="QuantizedWeight")


# Not an ABC, whose isinstance() is several times slower.
@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """E frozen matrices of shape [out, in], held as codes and scales.

    Attributes:
        format: The name that `quantize` takes and backends list.
        number: Its code in stored layouts and in abi.h, which can never change.
        packing: How many elements a byte of codes holds.
        extra: The name of the tensor that it may have besides codes and scales.
        default_zero: The zero point of a weight that has none of its own.
        activation_codes: The type that `quantize_activations` lets its input rows be rounded to.
    """

    format: ClassVar[str]
    number: ClassVar[int]
    packing: ClassVar[int] = 1
    default_group_size: ClassVar[int]
    extra: ClassVar[str] = "zeros"
    takes_zero_points: ClassVar[bool] = False
    default_zero: ClassVar[int] = 0
    activation_codes: ClassVar[torch.dtype] = torch.int8

    def __init_subclass__(cls) -> None:
        FORMAT_TYPES.setdefault(cls.format, cls)

    def __post_init__(self) -> None:
        for name, tensor in self.tensors().items():
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device}, but the codes are on {self.device}; move it there")

    @abstractmethod
    def arguments(self) -> WeightArguments:
        """This weight as ops take it, sharing its memory. The block may be 0 by 0 if the scales tile it evenly."""

    @staticmethod
    @abstractmethod
    def _fields(codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> tuple[Any, ...]:
        """The constructor's arguments for `from_parts`."""

    @staticmethod
    @abstractmethod
    def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """One expert's codes and scales as numbers, before any zero point or factor."""

    @staticmethod
    @abstractmethod
    def check_group_size(asked: int, columns: int) -> int:
        """How many columns will share a scale, when `quantize` is asked for this size."""

    @staticmethod
    @abstractmethod
    def round(groups: Tensor, limit: float, zero_points: bool) -> Rounded:
        """Chooses codes and a scale for each group, on the terms of `moe_hal.weights.rounding`."""

    @classmethod
    @abstractmethod
    def empty(cls, like: Tensor, group_size: int, zero_points: bool) -> QuantizedWeight:
        """Room for the rounded values of `like`, with its factor if the format has one."""

    @classmethod
    def from_parts(
        cls: type[_Self], codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks, *, check: bool = True
    ) -> _Self:
        """The weight with these tensors and `blocks`, sharing their memory. Codes and float8 scales may come as uint8.

        Leave out the check only for a weight that has had it, or has no elements.
        """
        fields = cls._fields(codes, scale, extra, blocks)
        if check or torch.compiler.is_compiling():
            return cls(*fields)
        weight = object.__new__(cls)
        weight.__dict__.update(zip(cls.__match_args__, fields))  # noqa: B905 (strict costs more than the rest)
        return weight

    @classmethod
    def arguments_of(cls, codes: Tensor, scale: Tensor, extra: Tensor | None, blocks: Blocks) -> WeightArguments:
        """`from_parts(...).arguments()`, unchecked, since an op's plan has made the check. Bytes may stay uint8."""
        return codes, scale, extra, cls.format, blocks

    @property
    def blocks(self) -> Blocks:
        """What `from_parts` needs besides the tensors. The block is 0 by 0 where their shapes tell it."""
        return 0, 0, 1

    def for_cutting(self, runs: int) -> QuantizedWeight:
        """The same values, in a form whose rows can be cut within each of `runs` equal runs, such as gate and up."""
        return self

    def rows_with_one_scale(self, runs: int) -> int:
        """How many rows share a scale, or 0 if all of a run's do."""
        return 1 if self.shape[1] > 1 else 0

    def operand(self) -> Weight:
        """This weight as kernels read it, sharing its memory."""
        codes, scale, extra, format, blocks = self.arguments()
        if not blocks[0]:
            assert scale is not None
            _, rows, columns = self.shape
            blocks = rows // scale.shape[1] if rows else 1, columns // max(scale.shape[2], 1), 1
        return Weight(format, codes, scale, extra, *blocks)

    @property
    def shape(self) -> torch.Size:
        """[E, out, in], counted in elements."""
        experts, rows, stored = self.arguments()[0].shape
        return torch.Size((experts, rows, stored * self.packing))

    @property
    def device(self) -> torch.device:
        return self.arguments()[0].device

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
        self._check_storage()
        operand = self.operand()
        values = torch.empty(operand.shape, dtype=dtype, device=self.device)
        for expert in range(len(values) if values.numel() else 0):
            values[expert] = operand.expert(expert, dtype)
        return values

    def to(self: _Self, device: str | torch.device) -> _Self:
        """This weight on another torch device. Codes and scales keep their types."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a quantised weight cannot be cast to {device}; use .dequantize({device})")
        self._check_storage()
        return dataclasses.replace(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def __getstate__(self) -> dict[str, Any]:
        float8 = {name: bits for name, each in self.tensors().items() if (bits := float8_as_bytes(each)) is not each}
        return vars(self) | float8 | {"_float8": list(float8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update({name: state[name].view(torch.float8_e4m3fn) for name in vars(self).pop("_float8", ())})

    def _check_storage(self) -> None:
        for name, tensor in self.tensors().items():
            check_storage(name, tensor)


def check_codes(name: str, codes: Tensor, dtype: torch.dtype, shape: str) -> None:
    check_type(name, codes, (dtype,))
    if codes.ndim != 3:
        raise ValueError(f"{name} must have shape {shape}, but has {list(codes.shape)}")


def check_type(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
    if found not in dtypes:
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, but is {found}")


def check_grid(name: str, scale: Tensor, accepted: list[tuple[int, ...]], hint: str) -> None:
    if not any(scale.shape == shape for shape in accepted):
        forms = " or ".join(str(list(shape)) for shape in accepted)
        raise ValueError(f"{name} must have shape {forms}, but has {list(scale.shape)} ({hint})")
