"""Which of a model's parameters each key of a checkpoint feeds, by transformers' own rules."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

# A checkpoint's key gives the parameter that it feeds; and if it is converted, the converter and the matching pattern.
Locator = Callable[[str], tuple[str, Any, str | None]]


def locator(skeleton: Any) -> Locator:
    transforms, parameters = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def locate(key: str) -> tuple[str, Any, str | None]:
        target, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, parameters)
        if target not in parameters and key in parameters:
            return key, None, None
        return target, None if pattern is None else by_pattern[pattern], pattern

    return locate
