"""Runs the experts of transformers' models: call `register()`, then pass `experts_implementation="moe_hal"`."""

# Importing these is what lets transformers load and save quantised experts, and decode our models more quickly.
from moe_hal.integrations.transformers import attention, families, growing_cache, overrides, quantizer, rounding_load  # noqa: F401
from moe_hal.integrations.transformers.checkpoints import load_quantized
from moe_hal.integrations.transformers.compiled_decoding import compile_decoding
from moe_hal.integrations.transformers.experts import register
from moe_hal.integrations.transformers.host_experts import keep_experts_on_cpu
from moe_hal.integrations.transformers.linears import dense_bytes, replace_linears
from moe_hal.integrations.transformers.quantize_model import expert_bytes, quantize_experts
from moe_hal.integrations.transformers.rounding_config import MoeHalConfig

__all__ = [
    "MoeHalConfig",
    "compile_decoding",
    "dense_bytes",
    "expert_bytes",
    "keep_experts_on_cpu",
    "load_quantized",
    "quantize_experts",
    "register",
    "replace_linears",
]

families.extend_when_imported()
