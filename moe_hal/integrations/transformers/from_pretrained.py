"""Lets `save_pretrained`, `from_pretrained` and `dequantize` handle models whose experts moe_hal holds quantised."""

import re
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_hal.integrations.transformers.experts import IMPLEMENTATION, register
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.ops.checks import check_shape
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored import StoredWeight, replace_weight
from moe_hal.weights.stored_form import entries_of, read_stored

QUANT_METHOD = "moe_hal"


@register_quantization_config(QUANT_METHOD)
class ExpertsQuantizationConfig(QuantizationConfigMixin):
    """Only names the method. Each stored weight carries its own format and version."""

    def __init__(self, **_: Any) -> None:
        self.quant_method: Any = QUANT_METHOD


@register_quantizer(QUANT_METHOD)
class ExpertsQuantizer(HfQuantizer):
    """Stores each quantised weight as a `state_dict` does, and an empty tensor under the float weight's own name.

    Without moe_hal, transformers skips a method that it does not know, and fills missing weights with random numbers.
    The empty tensor's shape makes it stop instead.
    """

    requires_calibration = True  # transformers' word for "loads only what is quantised already".

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state_dict = model.state_dict()
        for key, matrix in expert_matrices(model).items():
            if isinstance(matrix.held, StoredWeight):
                state_dict[key] = torch.empty(0)
        return state_dict, {}

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        # A checkpoint of a model with a head also loads into the bare model, and the other way round.
        prefix = f"{model.base_model_prefix}."
        files = options["checkpoint_files"] or []
        tensors = {key.removeprefix(prefix): tensor for file in files for key, tensor in load_file(file).items()}
        self._found: dict[str, QuantizedWeight] = {}
        for key, matrix in expert_matrices(model).items():
            name = key.removeprefix(prefix)
            if name not in tensors or not tensors[name].numel():
                weight = self._found[key] = read_stored(entries_of(tensors, name), name)
                check_shape(name, weight.shape, "[E, out, in]", matrix.shape)
                replace_weight(matrix.module, matrix.name, nn.Parameter(torch.empty(0)))
        parts = {rf"{re.escape(key.removeprefix(prefix))}\.(layout|codes|scale|zeros)$" for key in self._found}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *parts}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        matrices = expert_matrices(model)
        while self._found:
            key, weight = self._found.popitem()
            matrices[key].install(weight)
        adopt(model)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module, name in expert_matrices(model).values():
            if isinstance(held := getattr(module, name), StoredWeight):
                values = held.unwrap().dequantize(dtype or model.dtype)
                replace_weight(module, name, nn.Parameter(values.mT.contiguous() if module.is_transposed else values))
        return model


def adopt(model: Any) -> None:
    """Makes moe_hal run this model's experts, and take part in saving them."""
    if IMPLEMENTATION not in ALL_EXPERTS_FUNCTIONS:
        register()
    model.set_experts_implementation(IMPLEMENTATION)
    model.config.quantization_config = ExpertsQuantizationConfig()
    model.hf_quantizer = ExpertsQuantizer(model.config.quantization_config)
    # Saving would otherwise cut our codes and scales into the per-expert tensors of the original checkpoint.
    model._weight_conversions = []
    # This flag forbids casts and training, and neither disturbs our weights.
    model.is_quantized = False
