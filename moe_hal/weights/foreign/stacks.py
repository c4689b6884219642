"""Builds one of a layer's two weights from the matrices that a checkpoint has for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from moe_hal.weights.convert import common_form, join_gate_up, stack
from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.foreign.layouts import StoredMatrix
from moe_hal.weights.foreign.reading import Matrix, as_floats, as_weight, read_matrix
from moe_hal.weights.foreign.schemes import Settings
from moe_hal.weights.formats import QuantizedWeight


@dataclass(frozen=True)
class Stack:
    """Where a checkpoint has a `w13` or a `w2`.

    Attributes:
        shape: [E, out, in].
        projections: The whole weight, or gate and then up. Each is one fused tensor, or a matrix for each expert.
        transposed: The model's floats are [E, in, out].
    """

    shape: Sequence[int]
    projections: Sequence[Sequence[StoredMatrix]]
    transposed: bool = False

    @property
    def members(self) -> list[StoredMatrix]:
        return [member for projection in self.projections for member in projection]


def read_stack(
    stored: Stack,
    tensors: Mapping[str, Tensor],
    settings: Settings,
    dtype: torch.dtype,
    on_floats: Callable[[str], None],
) -> QuantizedWeight | Tensor:
    """[E, out, in], quantised if one form holds every member exactly.

    Args:
        tensors: Only this stack's are read.
        on_floats: Is told why, if quantised members had to become floats of `dtype`.
    """
    experts, rows, columns = stored.shape
    rows //= len(stored.projections)
    projections = [
        [
            read_matrix(each, tensors, settings, (experts // len(members), rows, columns), stored.transposed)
            for each in members
        ]
        for members in stored.projections
    ]
    if any(member.is_quantized for member in stored.members):
        try:
            return _quantized(stored, projections, dtype)
        except NoExactFormError as error:
            on_floats(str(error))
    if len(stored.members) == 1:
        return as_floats(projections[0][0], dtype)
    values = as_floats(projections[0][0], dtype).new_empty(tuple(stored.shape))
    for part, matrices in zip(values.split(rows, 1), projections, strict=True):
        for place, matrix in zip(part.chunk(len(matrices)), matrices, strict=True):
            place.copy_(as_floats(matrix, dtype))
    return values


def _quantized(stored: Stack, projections: list[list[Matrix]], dtype: torch.dtype) -> QuantizedWeight:
    matrices = [matrix for members in projections for matrix in members]
    weights = [as_weight(member.name, matrix) for member, matrix in zip(stored.members, matrices, strict=True)]
    alike = common_form(weights)
    size = sum(weight.nbytes for weight in alike)
    if size > max(sum(weight.nbytes for weight in weights), torch.Size(stored.shape).numel() * dtype.itemsize):
        raise NoExactFormError("its members' scales lie so differently that a common form would be larger than floats")
    parts = []
    for members in projections:
        own, alike = alike[: len(members)], alike[len(members) :]
        parts.append(own[0] if len(own) == 1 else stack(own))
    return reduce(join_gate_up, parts)
