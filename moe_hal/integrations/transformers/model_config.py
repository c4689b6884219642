"""Keeps a model's config in step with the form of its weights."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered, experts_modules
from moe_hal.integrations.transformers.matrices import (
    PinnedConfig,
    has_quantized_experts,
    has_quantized_weights,
    pin_implementation,
)

QUANT_METHOD = "moe_hal"


@register_quantization_config(QUANT_METHOD)
class ExpertsQuantizationConfig(QuantizationConfigMixin):
    """Only names the method. Each stored weight carries its own format and version."""

    def __init__(self, **_: Any) -> None:
        self.quant_method: Any = QUANT_METHOD


def names_moe_hal(settings: Any) -> bool:
    """Whether this `quantization_config`, an object or a dict or None, is ours."""
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return bool(method == QUANT_METHOD)


def update_config(model: Any) -> None:
    """Call it when a weight's form may have changed. Once the experts have been quantised, moe_hal runs them."""
    # Another library's config stays, if that library holds some of the model's weights.
    quantized = has_quantized_weights(model) and not has_foreign_quantizer(model)
    labelled = names_moe_hal(getattr(model.config, "quantization_config", None))
    # A body's config is its model's too, which is out of reach.
    if quantized != labelled and not may_be_a_body(model):
        _stop_sharing_config(model)
    pin_implementation(experts_modules(model))
    if has_quantized_experts(model):
        ensure_registered()
        model.set_experts_implementation(IMPLEMENTATION)
    if quantized:
        model.config.quantization_config = ExpertsQuantizationConfig()
    elif labelled:
        del model.config.quantization_config
    model._experts_changed_form = True


def has_foreign_quantizer(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer is not None and not names_moe_hal(getattr(quantizer, "quantization_config", None))


def may_be_a_body(model: Any) -> bool:
    # `from_pretrained` leaves this attribute on the outermost model alone.
    # Llama 4's models with a head name a body that they do not have.
    return model.base_model is model and not model.can_generate() and not hasattr(model, "_weight_conversions")


def _stop_sharing_config(model: Any) -> None:
    """Models that are built from one config object all keep that object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        pinned = [value for value in vars(module).values() if isinstance(value, PinnedConfig)]
        for owner in (module, *pinned):
            for name, value in vars(owner).items():
                if isinstance(value, PreTrainedConfig):
                    vars(owner)[name] = copies.get(id(value), value)
