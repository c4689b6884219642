"""Extends the two steps of `from_pretrained` where `MoeHalConfig` needs more than a quantiser is shown."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import load_state_dict

from moe_hal.integrations.transformers.checkpoint_files import check_has_floats, modelopt_settings
from moe_hal.integrations.transformers.placement import Placement
from moe_hal.integrations.transformers.rounding_config import MoeHalConfig, as_recipe, take_recipe
from moe_hal.integrations.transformers.rounding_quantizer import RoundingQuantizer

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SHARDING_OPTIONS = ("distributed_config", "tp_plan", "tp_size")

_from_pretrained = vars(PreTrainedModel)["from_pretrained"].__func__
_load_pretrained_model = PreTrainedModel._load_pretrained_model


@functools.wraps(_from_pretrained)
def _checked_from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
    if as_recipe(getattr(options.get("config"), "quantization_config", None)) is not None:
        options["config"] = copy.deepcopy(options["config"])
        in_config = take_recipe(options["config"])
        if options.get("quantization_config") is None:
            options["quantization_config"] = in_config
    if (recipe := as_recipe(options.get("quantization_config"))) is not None:
        _check_before_fetching(recipe, cls, pretrained_model_name_or_path, options)
    return _from_pretrained(cls, pretrained_model_name_or_path, *arguments, **options)


def _check_before_fetching(recipe: MoeHalConfig, model_class: Any, name: Any, options: Mapping[str, Any]) -> None:
    """transformers fetches the weights before it builds the model, and drops a method that it does not know."""
    for option in (option for option in _SHARDING_OPTIONS if options.get(option) is not None):
        raise ValueError(
            f"MoeHalConfig cannot quantise what {option} shards; to serve on several ranks, use load_sharded"
        )
    Placement(options.get("device_map"), None, options.get("offload_folder"))
    hub: Any = {option: options[option] for option in _HUB_OPTIONS if options.get(option) is not None}
    config = options.get("config")
    if not isinstance(config, PreTrainedConfig):
        name = maybe_load_adapters(name, hub, **options.get("adapter_kwargs") or {})[1]
        config = model_class.config_class.from_pretrained(config or name, **hub)
        if take_recipe(config) is not None:  # transformers would go by that one.
            raise ValueError(
                f"the config of {str(name)!r} has a MoeHalConfig of its own; to use another, load the config and pass "
                "it as config="
            )
    check_has_floats(name, config, name and not Path(name).is_file() and modelopt_settings(str(name), **hub))
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"  # The load may be given others.
    try:
        with torch.device("meta"):
            skeleton = model_class(config)
    except TypeError:  # A subclass takes other arguments. It is checked once it has been built.
        return
    recipe.check_model(skeleton)


@functools.wraps(_load_pretrained_model)
def _load_but_rounded(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *arguments: Any, **options: Any
) -> Any:
    def load(tensors: Any) -> Any:
        return _load_pretrained_model(model, tensors, checkpoint_files, load_config, *arguments, **options)

    quantizer = load_config.hf_quantizer
    if not (isinstance(quantizer, RoundingQuantizer) and quantizer.jobs):  # An adapter comes here after its model.
        return load(state_dict)
    tensors = dict(state_dict or {})
    for file in checkpoint_files if state_dict is None else ():
        unmapped: Any = {"disable_mmap": True} if getattr(load_config, "disable_mmap", False) else {}
        tensors |= load_state_dict(file, weights_only=load_config.weights_only, **unmapped)
    return quantizer.load_the_rest(functools.partial(load, tensors), model, tensors, load_config)


_model_class: Any = PreTrainedModel
_model_class.from_pretrained = classmethod(_checked_from_pretrained)
_model_class._load_pretrained_model = staticmethod(_load_but_rounded)
