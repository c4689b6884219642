"""Reads a model's weights from a float checkpoint a matrix at a time, converted as transformers would convert them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from moe_hal.integrations.transformers.key_mapping import Locator, Source, convert
from moe_hal.integrations.transformers.matrices import ExpertMatrix
from moe_hal.layers.weight_slots import AnyWeight, WeightSlot
from moe_hal.weights.foreign.reading import check_floats
from moe_hal.weights.foreign.schemes import FETCH_AGAIN
from moe_hal.weights.quantize import quantize

# They only lay whole tensors side by side. By name, since not every release has them all.
_JOINING = {"MergeModulelist", "Concatenate", "ErnieFuseAndSplitTextVisionExperts"}


class _Parameter(NamedTuple):
    """What a checkpoint's tensors make.

    Attributes:
        open: Given a type, it gives the call that reads the nth matrix, laid out as the parameter is.
    """

    shape: tuple[int, ...]
    tensors: Mapping[str, Tensor]
    open: Callable[[torch.dtype], Callable[[int], Tensor]]


@dataclass(frozen=True)
class StoredFloats:
    """What a checkpoint has for one weight. The tensors are mapped, and only `read` touches their values.

    Attributes:
        key: The weight's, in the model.
        needed: Its shape as a parameter.
    """

    key: str
    needed: tuple[int, ...]
    experts: int
    transposed: bool
    found: _Parameter

    @property
    def fits(self) -> bool:
        return self.found.shape == self.needed

    def check_fits(self) -> None:
        if not self.fits:
            found, needed = list(self.found.shape), list(self.needed)
            raise ValueError(f"{self.key} has shape {found}, but the config needs {needed}. {FETCH_AGAIN}")

    def read(
        self,
        dtype: torch.dtype,
        recipe: Mapping[str, Any] | None = None,
        experts: range | None = None,
        device: torch.device | str = "cpu",
    ) -> AnyWeight:
        """[E, out, in], with E = 1 for a dense layer's. Only one matrix at a time exists beside the result.

        Args:
            dtype: The values are cast to it before they are rounded, as they are in a float model.
            recipe: The arguments of `moe_hal.quantize`, or None for floats.
            experts: Left out, all.
        """
        self.check_fits()
        matrix_of = self.found.open(dtype)

        def read_one(expert: int) -> AnyWeight:
            # Some families have their experts end to end in one matrix.
            flat = len(self.needed) == 2
            matrix = matrix_of(0).unflatten(0, (self.experts, -1))[expert] if flat else matrix_of(expert)
            matrix = (matrix.mT if self.transposed else matrix).to(device, dtype)[None]
            try:
                return quantize(matrix, **recipe) if recipe else matrix
            except ValueError:
                self._check_finite(dtype)
                raise

        experts = range(self.experts) if experts is None else experts
        return _stacked(map(read_one, experts), len(experts))

    def _check_finite(self, dtype: torch.dtype) -> None:
        """Names the checkpoint's own tensor, where `quantize` knows only the matrix that it was given."""
        for key, tensor in self.found.tensors.items():
            for number, matrix in enumerate(tensor if tensor.ndim == 3 else [tensor]):
                if len(places := matrix.to(dtype).float().isfinite().logical_not_().nonzero()):
                    place = [number][: tensor.ndim - 2] + places[0].tolist()
                    narrowest = str(dtype if dtype.itemsize < 4 else torch.float32).removeprefix("torch.")
                    raise ValueError(
                        f"{key}{place} is {tensor[tuple(place)].item()}; only numbers that are finite in {narrowest} "
                        "can be quantised"
                    ) from None


class _Group(NamedTuple):
    """The tensors that transformers converts together. `target` is the first parameter that they feed."""

    target: str
    converter: Any
    sources: list[Source]


def find_floats(
    skeleton: Any, tensors: Mapping[str, Tensor], wanted: Mapping[str, WeightSlot], locate: Locator
) -> dict[str, StoredFloats]:
    """For each wanted weight that the checkpoint has, whatever its shape there.

    A tensor that also feeds a parameter which is not wanted is left out, since transformers must read that one.

    Args:
        skeleton: The model on `meta`. Its parameters must keep their shapes for as long as the results are read.
    """
    groups: dict[str, _Group] = {}
    for key in sorted(tensors, key=dot_natural_key):
        target, converter, pattern = locate(key)
        if target in wanted:
            groups.setdefault(target, _Group(target, converter, [])).sources.append(Source(key, pattern, tensors[key]))
    found = {}
    for group in groups.values():
        try:
            fed = _fed_by(group, skeleton)
        except (IndexError, RuntimeError) as error:
            raise ValueError(
                f"the checkpoint's tensors for {group.target}, such as {group.sources[0].key}, are incomplete or do "
                f"not fit together ({error}). {FETCH_AGAIN}"
            ) from error
        for key, parameter in fed.items() if fed.keys() <= wanted.keys() else ():
            slot = wanted[key]
            transposed = isinstance(slot, ExpertMatrix) and slot.is_transposed
            found[key] = StoredFloats(key, tuple(slot.float_shape), slot.shape[0], transposed, parameter)
    return found


def _fed_by(group: _Group, skeleton: Any) -> dict[str, _Parameter]:
    target, converter, sources = group
    joins = converter is None or all(type(step).__name__ in _JOINING for step in converter.operations)
    for key, _, tensor in sources if joins else ():
        check_floats(key, tensor, ". If it is quantised already, load it with load_quantized")
    if converter is None:
        key, _, tensor = sources[0]
        return {target: _Parameter(tuple(tensor.shape), {key: tensor}, lambda _: partial(_matrix, tensor))}
    if joins and len({source.tensor.shape for source in sources}) == 1 and sources[0].tensor.ndim == 2:
        # The converter is run on a number in place of each tensor, which shows where that tensor goes.
        numbers = [source._replace(tensor=torch.tensor([[n]], device="cpu")) for n, source in enumerate(sources)]
        return {name: _joined(sources, grid) for name, grid in convert(converter, target, numbers, skeleton).items()}

    def converted(name: str, dtype: torch.dtype) -> Callable[[int], Tensor]:
        cast = [source._replace(tensor=source.tensor.to(dtype)) for source in sources]
        return partial(_matrix, convert(converter, target, cast, skeleton)[name])

    blanks = [source._replace(tensor=source.tensor.to("meta", torch.float32)) for source in sources]
    tensors = {key: tensor for key, _, tensor in sources}
    return {
        name: _Parameter(tuple(blank.shape), tensors, partial(converted, name))
        for name, blank in convert(converter, target, blanks, skeleton).items()
    }


def _joined(sources: Sequence[Source], grid: Tensor) -> _Parameter:
    """`grid` has the parameter's axes, and says which source lies in each block of it."""

    def matrix_of(expert: int) -> Tensor:
        rows = [_cat([sources[number].tensor for number in row], 1) for row in _matrix(grid, expert).tolist()]
        return _cat(rows, 0)

    rows, columns = sources[0].tensor.shape
    shape = (*grid.shape[:-2], grid.shape[-2] * rows, grid.shape[-1] * columns)
    used = (sources[number] for number in grid.flatten().tolist())
    return _Parameter(shape, {key: tensor for key, _, tensor in used}, lambda _: matrix_of)


def _matrix(tensor: Tensor, expert: int) -> Tensor:
    return tensor[expert] if tensor.ndim == 3 else tensor


def _cat(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def _stacked(matrices: Iterator[AnyWeight], count: int) -> AnyWeight:
    """Unlike `convert.stack`, it lets go of each matrix before the next is made."""
    first = next(matrices)
    if count == 1:
        return first
    stacks = {name: part.new_empty((count, *part.shape[1:])) for name, part in _parts(first).items()}
    for expert in range(count):
        for name, part in _parts(next(matrices) if expert else first).items():
            stacks[name][expert] = part[0]
    return stacks["values"] if isinstance(first, Tensor) else dataclasses.replace(first, **stacks)


def _parts(weight: AnyWeight) -> dict[str, Tensor]:
    return {"values": weight} if isinstance(weight, Tensor) else weight.tensors()
