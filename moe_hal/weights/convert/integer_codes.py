"""Integer codes of any width and grouping, on their way from a checkpoint to one of our types."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.formats import INT4_DEFAULT_ZERO, WHOLE_ROW, Int4Weight, Int8Weight
from moe_hal.weights.formats.integer_groups import INTEGER_GROUP_SIZES
from moe_hal.weights.nibbles import unpack_nibbles

_INT8 = torch.iinfo(torch.int8)


@dataclass(frozen=True)
class IntegerCodes:
    """(code - zero) · scale.

    Attributes:
        codes: uint8 [E, out, ceil(in/2)] of unsigned nibbles, or int8 [E, out, in].
        scale, zeros: [E, out, groups].
        group_size: As the config states it, or None if the shapes must tell.
        g_idx: Each column's group, if the checkpoint lists them.
    """

    codes: Tensor
    columns: int
    scale: Tensor
    zeros: Tensor
    group_size: int | None
    g_idx: Tensor | None = None

    def __post_init__(self) -> None:
        if self.scale.shape[:2] != self.codes.shape[:2]:
            raise ValueError(
                f"the codes are for [E, out] = {list(self.codes.shape[:2])}, but the scales for "
                f"{list(self.scale.shape[:2])}"
            )
        if not self.scale.is_floating_point():
            raise TypeError(f"the scales of integer codes must be floats, but are {self.scale.dtype}")
        if self.zeros.shape != self.scale.shape:
            raise ValueError(
                f"the zero points unpack to {list(self.zeros.shape)}, but the scales to {list(self.scale.shape)}"
            )
        groups, g_idx = self.scale.shape[2], self.g_idx
        if g_idx is not None and (g_idx.shape[-1:] != (self.columns,) or g_idx.min() < 0 or g_idx.max() >= groups):
            raise ValueError(f"g_idx must give one of {groups} groups for each of {self.columns} columns")

    def weight(self) -> Int4Weight | Int8Weight:
        """A group that we lack is cut into smaller ones that repeat its scale."""
        if self.g_idx is not None and not (self.g_idx == self._groups_in_order()).all():
            raise NoExactFormError(
                "act-order (GPTQ's desc_act, compressed-tensors' actorder='group') cannot be converted exactly: g_idx "
                "scatters each group's columns. Use a checkpoint made without it, or with static groups"
            )
        source = self._groups_in_order()[:: self._piece()]
        scale = self.scale[..., source].contiguous()
        if self.codes.dtype == torch.int8:
            return Int8Weight(self._without_zeros().contiguous(), scale)
        if self.columns % 2:
            raise NoExactFormError(f"rows of odd width ({self.columns}) do not fit int4, with two columns to a byte")
        symmetric = (self.zeros == INT4_DEFAULT_ZERO).all()
        zeros = None if symmetric else self.zeros[..., source].to(torch.uint8).contiguous()
        return Int4Weight(self.codes.contiguous(), scale, zeros)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The [E, out, in] values, even where `weight` has no type for them."""
        in_order = self._groups_in_order()
        groups = (in_order if self.g_idx is None else self.g_idx.long()).expand(len(self.codes), -1)
        values = self.codes.new_empty((*self.codes.shape[:2], self.columns), dtype=dtype)
        exact = torch.promote_types(dtype, torch.float32)
        for expert, (codes, group) in enumerate(zip(self.codes, groups, strict=True)):
            codes = codes if codes.dtype == torch.int8 else unpack_nibbles(codes)[:, : self.columns]
            values[expert] = (codes.to(exact) - self.zeros[expert][:, group]) * self.scale[expert].to(exact)[:, group]
        return values

    def check_groups(self) -> None:
        """Raises unless the group size is known, and fits."""
        self._size()

    def _without_zeros(self) -> Tensor:
        if not self.zeros.any():
            return self.codes
        centred = self.codes.short() - self.zeros[..., self._groups_in_order()]
        if centred.min() < _INT8.min or centred.max() > _INT8.max:
            raise NoExactFormError(
                "asymmetric int8 cannot be converted exactly, since int8 weights have no zero points"
            )
        return centred.to(torch.int8)

    def _groups_in_order(self) -> Tensor:
        return torch.arange(self.columns, device=self.scale.device) // self._size()

    def _piece(self) -> int:
        if self.scale.shape[2] == 1:
            return self.columns
        size = self._size()
        fitting = [piece for piece in INTEGER_GROUP_SIZES if size % piece == 0 and self.columns % piece == 0]
        if not fitting:
            raise NoExactFormError(
                f"groups of {size} in rows of {self.columns} cannot be converted exactly; both must be multiples of "
                f"{INTEGER_GROUP_SIZES[0]}"
            )
        return max(fitting)

    def _size(self) -> int:
        columns, groups = self.columns, self.scale.shape[2]
        if self.group_size is not None:
            if not groups_fit(self.group_size, columns, groups):
                raise ValueError(
                    f"group_size={self.group_size} does not fit rows of {columns} that have {groups} scales"
                )
            return columns if self.group_size == WHOLE_ROW else self.group_size
        for size in (columns, *INTEGER_GROUP_SIZES):
            if size * groups == columns:
                return size
        raise ValueError(f"rows of {columns} have {groups} scales, which does not tell the group size; pass group_size")


def groups_fit(size: int, columns: int, groups: int) -> bool:
    return groups == 1 if size == WHOLE_ROW else size > 0 and -(-columns // size) == groups
