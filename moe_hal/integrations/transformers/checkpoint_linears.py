"""Finds the quantised matrices of another library's checkpoint that a model's linear layers can keep as codes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from moe_hal.integrations.transformers.dense_layers import dense_matrices, tied_keys
from moe_hal.integrations.transformers.key_mapping import Source, convert, locator
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.foreign import Settings, Stack, StoredMatrix, read_matrix, read_stack
from moe_hal.weights.foreign.reading import shape_of
from moe_hal.weights.foreign.rows import take_rows
from moe_hal.weights.foreign.schemes import FETCH_AGAIN

# Along their first axis, these only move whole rows. By name, since not every release has them all.
_ROW_STEPS = {"Chunk", "Concatenate", "Interleave", "PermuteForRope", "Split"}


class StoredLinear(NamedTuple):
    """Where a checkpoint has a linear layer's weight.

    Attributes:
        members: Each with the converter's pattern that it matches.
        converter: What transformers would make their floats into the weights with, if anything.
        targets: The shapes of all the weights that they make, the one that transformers knows them by first.
    """

    key: str
    members: list[tuple[StoredMatrix, str | None]]
    converter: Any
    targets: dict[str, torch.Size]

    def read(
        self,
        skeleton: Any,
        tensors: Mapping[str, Tensor],
        settings: Settings,
        dtype: torch.dtype,
        on_floats: Callable[[str], None],
    ) -> AnyWeight:
        """[1, out, in]."""
        if self.converter is None:
            stack = Stack((1, *self.targets[self.key]), [[self.members[0][0]]])
            return read_stack(stack, tensors, settings, dtype, on_floats)
        total, columns = sum(shape[0] for shape in self.targets.values()), self.targets[self.key][1]
        known = (1, total, columns) if len(self.members) == 1 else None
        matrices = {stored.name: read_matrix(stored, tensors, settings, known) for stored, _ in self.members}
        shapes = [shape_of(matrix) for matrix in matrices.values()]
        if sum(shape[1] for shape in shapes) != total or any(shape[::2] != (1, columns) for shape in shapes):
            raise ValueError(
                f"{self.key} has shape {list(self.targets[self.key])}, which {' and '.join(matrices)} do not make. "
                f"{FETCH_AGAIN}"
            )
        # The converter is run on each row's number, which shows where that row goes.
        numbers = torch.arange(total, device="cpu")[:, None].split([shape[1] for shape in shapes])
        sources = [
            Source(each.name, pattern, rows) for (each, pattern), rows in zip(self.members, numbers, strict=True)
        ]
        rows = convert(self.converter, next(iter(self.targets)), sources, skeleton)[self.key].flatten()
        if len(rows) != self.targets[self.key][0]:
            raise ValueError(
                f"{self.key} would have {len(rows)} rows, but the config needs {self.targets[self.key][0]}"
            )
        return take_rows(matrices, rows, dtype, on_floats)


def find_linears(skeleton: Any, matrices: Iterable[StoredMatrix]) -> dict[str, StoredLinear]:
    """By the weight's key. Routers, tied weights, and those that the model's own code reads, need floats."""
    tied = {key for keys in tied_keys(skeleton) for key in keys}
    slots = {key: slot for key, slot in dense_matrices(skeleton).items() if isinstance(slot.module, nn.Linear)}
    locate, groups = locator(skeleton), dict[str, tuple[Any, list[tuple[StoredMatrix, str | None]]]]()
    for stored in sorted(matrices, key=lambda stored: dot_natural_key(stored.name)):
        target, converter, pattern = locate(stored.name)
        groups.setdefault(target, (converter, []))[1].append((stored, pattern))
    found: dict[str, StoredLinear] = {}
    for target, (converter, members) in groups.items():
        patterns = [target] if converter is None else converter.target_patterns
        keys = [target.replace(patterns[0], pattern) for pattern in patterns]
        keeps_codes = _moves_rows(converter) and all(key in slots and key not in tied for key in keys)
        if keeps_codes and any(stored.is_quantized for stored, _ in members):
            targets = {key: slots[key].float_shape for key in keys}
            found |= {key: StoredLinear(key, members, converter, targets) for key in keys}
    return found


def _moves_rows(converter: Any) -> bool:
    steps = () if converter is None else converter.operations
    return all(type(step).__name__ in _ROW_STEPS and getattr(step, "dim", 0) == 0 for step in steps)
