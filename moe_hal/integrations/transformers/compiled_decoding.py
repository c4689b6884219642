"""Has `generate` run each decoding step as one Inductor program, over a static cache."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import wrapt
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from torch.nn.modules.module import _has_any_global_hook
from transformers import CompileConfig, GenerationMixin, PreTrainedModel, StaticCache

from moe_hal.integrations.transformers.trimmed_cache import capacity_of, marked_lengths, trim_layers
from moe_hal.ops.checks import check_count

# A program serves one size of cache, so sizes are rounded up to a power of two, and to at least this.
_LEAST_CAPACITY = 2048
# These would check each tensor between two kernels, on every step.
_CPU_OPTIONS = {"size_asserts": False, "alignment_asserts": False}
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _DecodingConfig(CompileConfig):
    _compile_all_devices = True  # type: ignore[assignment]


def compile_decoding(
    model: Any, *, max_length: int = _LEAST_CAPACITY, batch_size: int = 1, progress: bool = True
) -> dict[str, Any]:
    """Compiles the model's decoding step now, and gives the options with which `model.generate` uses it.

    A longer text, another batch size, or a change into or out of inference mode is compiled for when it comes.

    Args:
        max_length: Of a prompt and its answer together.
        progress: Show it on stderr.

    Raises:
        ValueError: transformers has no static cache for this model, or cannot compile it where it is.
    """
    max_length, batch_size = check_count("max_length", max_length), check_count("batch_size", batch_size)
    config: Any = _DecodingConfig()
    if model.device.type == "cpu":
        config.mode, config.options = None, {name: value for name, value in _CPU_OPTIONS.items() if _is_option(name)}
    options = {"cache_implementation": "static", "max_cache_len": max_length, "compile_config": config}
    ids = torch.zeros(batch_size, 2, dtype=torch.long, device=model.device)
    one_step = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    console = Console(stderr=True, quiet=not progress)
    console.print("Compiling the decoding step. Later runs reuse most of this work.")
    with Progress(SpinnerColumn(), TimeElapsedColumn(), console=console, transient=True) as display:
        display.add_task("", total=None)
        model.generate(ids, attention_mask=torch.ones_like(ids), **one_step, **options)
    return options


def _is_option(name: str) -> bool:
    return name in torch._inductor.list_options()


@wrapt.patch_function_wrapper(GenerationMixin, "_prepare_cache_for_generation")
def _prepare_cache(original: Callable[..., Any], model: Any, arguments: Any, options: Any) -> Any:
    named = inspect.signature(original).bind(*arguments, **options).arguments
    config, model_kwargs = named["generation_config"], named["model_kwargs"]
    if not isinstance(config.compile_config, _DecodingConfig):
        return original(*arguments, **options)
    needed = named["max_cache_length"]  # Unlike `config.max_length`, it counts a prompt of embeddings.
    given = next((model_kwargs[name] for name in _CACHE_NAMES if model_kwargs.get(name) is not None), None)
    if config.disable_compile or config.num_beams > 1:
        # transformers compiles no beam search, and would copy a static cache's whole capacity for each token.
        config.cache_implementation = config.max_cache_len = config.compile_config = None
        return original(*arguments, **options)
    if given is None:
        config.max_cache_len = 1 << (max(needed, config.max_cache_len or 0, _LEAST_CAPACITY) - 1).bit_length()
    else:
        _check_reusable(given, needed)
        config.cache_implementation = config.max_cache_len = None
    result = original(*arguments, **options)
    if not model._valid_auto_compile_criteria(model_kwargs, config):
        raise ValueError(
            f"cannot compile {type(model).__name__}'s decoding: transformers has no static cache for it, its cache is "
            "turned off, or it is offloaded"
        )
    for cache in model_kwargs.values():
        if isinstance(cache, StaticCache) and cache is not given and model.device.type == "cpu":
            trim_layers(cache, config.max_cache_len)
    return result


def _check_reusable(cache: Any, needed: int) -> None:
    if not isinstance(cache, StaticCache):
        raise ValueError(
            f"compiled decoding cannot continue from a {type(cache).__name__}; pass a StaticCache, such as the one "
            "that generate gives with the same options and return_dict_in_generate=True"
        )
    if (capacity := capacity_of(cache)) is not None and capacity < needed:
        raise ValueError(
            f"this cache has room for {capacity} tokens, but the text may need {needed}; lower max_new_tokens, or "
            "start again with a larger max_length in compile_decoding"
        )


@wrapt.patch_function_wrapper(PreTrainedModel, "get_compiled_call")
def _get_compiled_call(original: Callable[..., Any], model: Any, arguments: Any, options: Any) -> Any:
    config = arguments[0] if arguments else options.get("compile_config")
    if not isinstance(config, _DecodingConfig):
        return original(*arguments, **options)

    # Dynamo keeps its programs by itself. transformers would keep this on the model, where copies would share it.
    @functools.cache
    def chosen() -> tuple[Any, bool]:
        """Checking for hooks on every step takes milliseconds, so an answer that starts with none is spared that."""
        hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        return torch.compile(_step_with_hooks if hooked else _step, **config.to_dict()), hooked

    def step(**inputs: Any) -> Any:
        ids = inputs.get("input_ids")
        # A chunk of the prompt or a draft would need a program for its length. No program notices a global hook.
        if ids is None or ids.shape[1] != 1 or _has_any_global_hook():
            return model(**inputs)
        compiled, hooked = chosen()
        # By default a program also runs after its modules gain hooks, and skips them. PEFT's `adapter_names` adds some.
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=not hooked), marked_lengths(inputs):
            return compiled(model, inputs)

    return step


def _step(model: Any, inputs: dict[str, Any]) -> Any:
    return model(**inputs)


def _step_with_hooks(model: Any, inputs: dict[str, Any]) -> Any:
    """Dynamo keeps each function's programs apart."""
    return model(**inputs)
