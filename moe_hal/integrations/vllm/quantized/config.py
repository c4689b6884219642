"""Claims quantised checkpoints from vLLM's own methods, and refuses early what the config alone rules out."""

import os
from typing import Any

import torch
from torch import nn

from moe_hal.integrations.vllm.internals import LinearBase
from moe_hal.integrations.vllm.quantized import internals
from moe_hal.integrations.vllm.quantized.checkpoint import QUANT_METHOD, checked_settings, is_own
from moe_hal.integrations.vllm.refusals import UnservedError

QUANTIZE_ACTIVATIONS = "MOE_HAL_VLLM_QUANTIZE_ACTIVATIONS"


def quantizes_activations() -> bool:
    value = os.environ.get(QUANTIZE_ACTIVATIONS, "")
    if value not in ("", "0", "1"):
        raise UnservedError(f"{QUANTIZE_ACTIVATIONS}={value}", "it must be 0 or 1")
    return value == "1"


class CheckpointConfig(internals.QuantizationConfig):
    """Has the dense layers built for floats. Only the tensors tell which are quantised, so the loader changes those."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Where vLLM has kernels for the dense layers, its own config stays, and only the experts are ours."""
        has_method = hf_quant_cfg.get("quant_method") or hf_quant_cfg.get("quant_algo")
        return QUANT_METHOD if is_own(hf_quant_cfg) or (has_method and not internals.has_dense_kernels()) else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CheckpointConfig":
        return cls()

    def get_name(self) -> str:
        return QUANT_METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # The backend says which devices it serves.

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return internals.UnquantizedLinearMethod()
        # It takes the cache's scales from the checkpoint.
        return internals.BaseKVCacheMethod(self) if internals.has_quantized_cache(layer) else None


def check_engine(model_config: Any, load_config: Any) -> None:
    quantizes_activations()
    if model_config.quantization is None:
        return
    settings = internals.settings_of(model_config)
    if settings is None or model_config.quantization_config is not None:
        raise UnservedError(
            f"--quantization {model_config.quantization}" if settings is None else "--quantization-config",
            "it reads only what a checkpoint has quantised already. Serve a quantised release of the model, or a "
            "folder from quantize_experts and save_pretrained",
        )
    if load_config.load_format not in internals.LOAD_FORMATS:
        raise UnservedError(
            f"a quantised model with --load-format {load_config.load_format}",
            f"it learns each weight's form from the checkpoint's files, with {', '.join(internals.LOAD_FORMATS)}",
        )
    try:
        checked_settings(settings)
    except ValueError as error:
        raise UnservedError(model_config.model, str(error)) from error
