"""Connects the quantised half of the plugin to vLLM's hooks."""

from moe_hal.integrations.vllm.internals import key_compiled_graphs
from moe_hal.integrations.vllm.quantized import config, forms, internals
from moe_hal.integrations.vllm.quantized.checkpoint import QUANT_METHOD
from moe_hal.integrations.vllm.quantized.experts import QuantizedExperts
from moe_hal.integrations.vllm.quantized.loader import Loader


def hook() -> None:
    internals.register_quantization_config(QUANT_METHOD)(config.CheckpointConfig)
    internals.before_reading_settings(config.check_engine)
    internals.replace_quantized_experts(QuantizedExperts)
    internals.replace_default_loader(Loader)
    # Both are built into a compiled graph.
    key_compiled_graphs(config.QUANTIZE_ACTIVATIONS, lambda: str(config.quantizes_activations()))
    key_compiled_graphs("MOE_HAL_VLLM_FORMS", forms.digest)
