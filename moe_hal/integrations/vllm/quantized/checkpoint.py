"""A quantised checkpoint's tensors, grouped into matrices, whether moe_hal or another library wrote them."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.convert import common_form, join_gate_up
from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.convert.integer_codes import IntegerCodes
from moe_hal.weights.foreign import Settings, Stack, StoredMatrix, find_matrices, read_matrix, read_settings, read_stack
from moe_hal.weights.foreign.reading import as_floats, check_floats, check_scales
from moe_hal.weights.foreign.schemes import FETCH_AGAIN
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored_form import DESCRIBED_TENSORS, is_placeholder, read_stored

QUANT_METHOD = "moe_hal"

_OWN_PARTS = ("layout", "codes", *DESCRIBED_TENSORS)
# vLLM rewrites the method in the configs of these models.
_ORIGINAL_METHODS = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}

_logger = logging.getLogger("vllm.moe_hal")


def is_own(config: Mapping[str, Any]) -> bool:
    """Whether this `quantization_config` is that of a folder that moe_hal saved."""
    return bool(config.get("quant_method") == QUANT_METHOD)


def checked_settings(config: Mapping[str, Any]) -> Settings:
    """Refuses what a `quantization_config` alone shows to be beyond us."""
    if is_own(config):
        return Settings([])
    method = config.get("quant_method", "")
    settings = read_settings({**config, "quant_method": _ORIGINAL_METHODS.get(method, method)})
    settings.check("its weights")
    return settings


class Checkpoint:
    """Reads a matrix or a stack at a time. What it gives may share the files' memory.

    Attributes:
        matrices: Every tensor or group of tensors, by the name that a float checkpoint has for it.
        dtype: The model's, for whatever has to become floats.
    """

    def __init__(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any], dtype: torch.dtype) -> None:
        self.tensors, self.dtype, self.is_own = tensors, dtype, is_own(config)
        self.matrices = _own_matrices(tensors) if self.is_own else _foreign_matrices(tensors)
        self.settings = checked_settings(config).among([matrix.module for matrix in self.matrices.values()])
        self._has_warned = False

    @property
    def unused(self) -> list[str]:
        """The tensors that are no part of any weight, by their names."""
        used = {key for stored in self.matrices.values() for key in (stored.name, *stored.keys.values())}
        return [key for key in self.tensors if key not in used]

    def codes_of(self, stored: StoredMatrix) -> Tensor | None:
        key = _codes_key(stored)
        return None if key is None else self.tensors[key]

    def read_matrix(self, stored: StoredMatrix) -> AnyWeight:
        """A quantised matrix as [E, out, in], in floats if none of our types holds it."""
        if self.is_own:
            return self._read_own(stored)
        matrix = read_matrix(stored, self.tensors, self.settings)
        try:
            return matrix.weight() if isinstance(matrix, IntegerCodes) else matrix
        except NoExactFormError as error:
            self.warn_of_floats(stored.name, str(error))
            return as_floats(matrix, self.dtype)

    def read_floats(self, stored: StoredMatrix) -> Tensor:
        """A tensor that has no scales."""
        tensor = self.tensors[stored.name]
        if is_placeholder(tensor) and self.is_own:
            raise ValueError(f"{stored.name}.layout is missing. {FETCH_AGAIN}")
        if stored.name.endswith(".weight") and tensor.ndim > 1:
            check_floats(stored.name, tensor, f". {FETCH_AGAIN}")
        return tensor

    def read_stack(self, stack: Stack) -> AnyWeight:
        if self.is_own and any(stored.is_quantized for stored in stack.members):
            return self._read_own_stack(stack)
        for stored in stack.members if self.is_own else ():
            self.read_floats(stored)
        on_floats = partial(self.warn_of_floats, stack.members[0].name)
        return read_stack(stack, self.tensors, self.settings, self.dtype, on_floats)

    def warn_of_floats(self, name: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _logger.warning("moe_hal keeps %s, and any weight like it, in floats, since %s", name, reason)

    def _read_own_stack(self, stack: Stack) -> QuantizedWeight:
        """DBRX has gate and up apart."""
        experts, rows, columns = stack.shape
        needed = [experts, rows // len(stack.members), columns]
        weights = [self._read_own(stored) for stored in stack.members]
        for stored, weight in zip(stack.members, weights, strict=True):
            if (found := list(weight.shape)) != needed:
                raise ValueError(
                    f"{stored.name} holds [E, out, in] = {found}, but the config needs {needed}. {FETCH_AGAIN}"
                )
        return reduce(join_gate_up, common_form(weights))

    def _read_own(self, stored: StoredMatrix) -> QuantizedWeight:
        weight = read_stored({part: self.tensors[key] for part, key in stored.keys.items()}, stored.name)
        try:
            check_scales(weight.tensors())
        except ValueError as error:
            raise ValueError(f"cannot load {stored.name}: {error}. {FETCH_AGAIN}") from error
        return weight


def _own_matrices(tensors: Mapping[str, Tensor]) -> dict[str, StoredMatrix]:
    names = {key.rpartition(".")[0] for key in tensors if key.endswith((".layout", ".codes"))}
    quantized = [
        StoredMatrix(name, {part: key for part in _OWN_PARTS if (key := f"{name}.{part}") in tensors})
        for name in sorted(names)
    ]
    for stored in (stored for stored in quantized if not stored.is_quantized):
        raise ValueError(f"{stored.name}.layout is missing. {FETCH_AGAIN}")
    return _with_plain_tensors(quantized, [key for key in tensors if key not in names])


def _foreign_matrices(tensors: Mapping[str, Tensor]) -> dict[str, StoredMatrix]:
    """A model's own tensors may have names that end as scales' do, but no matrix lies beside them."""
    found = find_matrices(tensors).values()
    quantized = [each for each in found if each.is_quantized and (key := _codes_key(each)) and tensors[key].ndim > 1]
    return _with_plain_tensors(quantized, [key for stored in found for key in stored.keys.values()])


def _with_plain_tensors(quantized: Sequence[StoredMatrix], keys: Sequence[str]) -> dict[str, StoredMatrix]:
    taken = {key for stored in quantized for key in stored.keys.values()}
    plain = [StoredMatrix(key, {"codes": key}) for key in keys if key not in taken]
    return {stored.name: stored for stored in sorted([*quantized, *plain], key=lambda stored: stored.name)}


def _codes_key(stored: StoredMatrix) -> str | None:
    return next((stored.keys[part] for part in ("qweight", "packed", "blocks", "codes") if part in stored.keys), None)
