"""Each further internal name of vLLM that quantised checkpoints need, and each place where they hook in."""

from collections.abc import Callable
from typing import Any

import wrapt
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from moe_hal.integrations.vllm.internals import LinearBase, ParallelLMHead, RoutedExperts, engine_config

__all__ = [
    "BaseKVCacheMethod",
    "DefaultModelLoader",
    "LinearMethodBase",
    "QuantizationConfig",
    "UnquantizedLinearMethod",
    "register_quantization_config",
]

# Those whose tensors stay valid while the rest are read.
LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral")


def has_dense_kernels() -> bool:
    """Whether vLLM has its own for quantised dense layers. On the CPU it lacks most, or needs AMX."""
    return not current_platform.is_cpu()


def settings_of(model_config: Any) -> dict[str, Any] | None:
    """The checkpoint's `quantization_config`, wherever vLLM found it."""
    return model_config.model_arch_config.quantization_config  # type: ignore[no-any-return]


def has_quantized_cache(layer: nn.Module) -> bool:
    return isinstance(layer, (Attention, MLAAttention)) and is_quantized_kv_cache(layer.kv_cache_dtype)


def may_hold_codes(layer: nn.Module, model_config: Any) -> bool:
    """Whether vLLM reaches this layer's weight only through its method.

    A model gives no `quant_config` to a layer whose weight it reads itself. Routers have kernels of their own, MLA
    multiplies by slices of `kv_b_proj`, and a head with a `head_dtype` of its own is cast at each step. Speculative
    decoding compares the draft's embedding and head with the target's, and would take two emptied heads for equal.
    """
    if isinstance(layer, LinearBase):
        return not (layer.quant_config is None or isinstance(layer, GateLinear) or layer.prefix.endswith("kv_b_proj"))
    speculation = engine_config().speculative_config
    if isinstance(layer, ParallelLMHead):
        is_draft = speculation and speculation.use_eagle() and model_config is speculation.draft_model_config
        return model_config.head_dtype == model_config.dtype and not is_draft
    return isinstance(layer, VocabParallelEmbedding) and speculation is None


def set_method(layer: Any, method: Any) -> None:
    """For a dense layer or an embedding that was built for floats."""
    layer.quant_method = method
    if isinstance(layer, VocabParallelEmbedding):
        layer.use_fused_embedding = False


def before_reading_settings(check: Callable[[Any, Any], None]) -> None:
    """Calls `check` with each `ModelConfig` and its `LoadConfig`, before any worker starts."""

    def read(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(VllmConfig, "_get_quantization_config", read)


def replace_quantized_experts(method: Callable[[Any], Any]) -> None:
    """Gives `method(moe_config)` to each layer of experts that has a `quant_config`, of whatever class."""

    def choose(original: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        return original(*args, **kwargs) if layer.quant_config is None else method(layer.moe_config)

    wrapt.wrap_function_wrapper(RoutedExperts, "_get_quant_method", choose)


def replace_default_loader(loader: type) -> None:
    # `register_model_loader` would print a warning for each of these, in every process.
    table = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    table.update({name: loader for name in LOAD_FORMATS if table[name] is DefaultModelLoader})
