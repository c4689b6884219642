"""Lets `from_pretrained` load a folder whose weights moe_hal stored quantised.

Pickles of 0.1.0's models name `ExpertsQuantizer` and `ExpertsQuantizationConfig` in this module.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from moe_hal.integrations.device_maps import AWAITS_CODES
from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.matrices import WEIGHT_NAMES, all_matrices, expert_matrices
from moe_hal.integrations.transformers.model_config import QUANT_METHOD, ExpertsQuantizationConfig, update_config
from moe_hal.integrations.transformers.tying import release_ties
from moe_hal.layers.host import is_on_host
from moe_hal.layers.weight_loading import read_quantized
from moe_hal.layers.weight_slots import WeightSlot, replace_weights
from moe_hal.weights.foreign.reading import check_scales
from moe_hal.weights.foreign.schemes import FETCH_AGAIN
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored_form import DESCRIBED_TENSORS

__all__ = ["ExpertsQuantizationConfig", "ExpertsQuantizer"]

# A matrix's name, and then the ending of one of its entries.
_ENTRY = re.compile(rf"(.*\.(?:{'|'.join(WEIGHT_NAMES)}))(\.(?!weight$|bias$)\w+)")


@register_quantizer(QUANT_METHOD)
class ExpertsQuantizer(HfQuantizer):
    """Reads the quantised weights, and leaves transformers all that is stored as floats."""

    requires_calibration = True  # transformers' word for "loads only what is quantised already".

    _blanks: Sequence[WeightSlot] = ()

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """transformers comes here again once it has chosen the devices, and so has no more use for the sizes."""
        for matrix in self._blanks:
            matrix.hold_blank(0, matrix.float_type)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        files = options["checkpoint_files"] or []
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError(
                "a config that names moe_hal's quantisation needs safetensors files; for other weights, build the "
                "model with from_config and call load_state_dict"
            )
        tensors = _by_parameter(model, {key: tensor for file in files for key, tensor in load_file(file).items()})
        matrices = all_matrices(model)
        read = {key: read_quantized(matrix, tensors, key) for key, matrix in matrices.items()}
        self._found = {key: weight for key, weight in read.items() if weight is not None}
        for key in expert_matrices(model):  # transformers would fill a missing one with random numbers.
            tied_to_floats = not self._found and key in model.all_tied_weights_keys
            if not (key in self._found or key in tensors or tied_to_floats):
                raise ValueError(f"{key}.layout is missing, and the checkpoint has no floats for that weight either")
        for key, weight in self._found.items():
            _check_scales(key, weight)
            # "auto" and the like go by the parameters' sizes. Then transformers loads the empty tensor into each.
            size = weight.nbytes if isinstance(options.get("device_map"), str) else 0
            matrices[key].hold_blank(-(-size // matrices[key].float_type.itemsize), matrices[key].float_type)
        # A tied head is saved once, under its embedding's name.
        ties = release_ties(model, self._found).items()
        self._ties = {key: source for key, source in ties if key not in tensors and source in self._found}
        _check_placed(model, {*self._found, *self._ties}, matrices, tensors)
        for key in self._ties:
            matrices[key].hold_blank(0, matrices[key].float_type)
        self._blanks = [matrices[key] for key in self._found]
        for key in (*self._found, *self._ties):
            vars(matrices[key].module)[AWAITS_CODES] = True
        entries = rf"\.({'|'.join(WEIGHT_NAMES)})\.({'|'.join(('layout', 'codes', *DESCRIBED_TENSORS))})$"
        placeholders = (f"^{re.escape(key)}$" for key in (*self._found, *self._ties))  # Tied ones are not saved.
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), entries}
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *placeholders}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        matrices = all_matrices(model)
        while self._found:
            key, weight = self._found.popitem()
            places: dict[torch.device, tuple[WeightSlot, ...]] = {}
            for matrix in (matrices[each] for each in (key, *self._ties) if self._ties.get(each, each) == key):
                vars(matrix.module).pop(AWAITS_CODES, None)
                device = weight.device if is_on_host(matrix.module) else matrix.held.device
                places[device] = (*places.get(device, ()), matrix)
            replace_weights({slots: weight.to(device) for device, slots in places.items()})
        model.all_tied_weights_keys.update(self._ties)
        return self.withdraw_from(model)

    def withdraw_from(self, model: Any) -> Any:
        # Its flags would forbid casts and training, and its hook for saving would drop a `state_dict` that is passed.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        model._weight_conversions = None
        update_config(model)
        return model


def _by_parameter(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """By the model's own names, which may have a head's prefix that the checkpoint's lack, or the other way round."""
    locate, renamed = locator(model), {}
    for key, tensor in tensors.items():
        stem, ending = entry.groups() if (entry := _ENTRY.fullmatch(key)) else (key, "")
        renamed[locate(stem)[0] + ending] = tensor
    return renamed


def _check_placed(model: Any, quantized: set[str], matrices: Collection[str], stored: Collection[str]) -> None:
    """transformers would load the empty tensor into a weight that cannot hold codes."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key in parameters:
        if key not in matrices and (key in quantized or f"{key}.layout" in stored):
            raise ValueError(f"{key} is stored quantised, but {type(model).__name__} needs it as floats")
    if getattr(model.config, "distributed_config", None) and any(key.endswith(".weight") for key in quantized):
        raise ValueError(
            "transformers cannot divide quantised dense layers among ranks; leave out distributed_config and tp_plan, "
            "and spread the experts with load_sharded"
        )


def _check_scales(key: str, weight: QuantizedWeight) -> None:
    try:
        check_scales(weight.tensors())
    except ValueError as error:
        raise ValueError(f"cannot load {key}: {error}. {FETCH_AGAIN}") from error
