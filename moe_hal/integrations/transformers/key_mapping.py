"""Which of a model's parameters each key of a checkpoint feeds, by transformers' own rules."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

# A checkpoint's key gives the parameter that it feeds; and if it is converted, the converter and the matching pattern.
Locator = Callable[[str], tuple[str, Any, str | None]]


class Source(NamedTuple):
    """A checkpoint's tensor, with the converter's pattern that its key matches."""

    key: str
    pattern: str | None
    tensor: Tensor


def locator(skeleton: Any, transforms: list[Any] | None = None) -> Locator:
    """`transforms` are those of a load that is under way. Left out, they are the model's usual ones."""
    transforms = get_model_conversion_mapping(skeleton) if transforms is None else transforms
    parameters = skeleton.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def locate(key: str) -> tuple[str, Any, str | None]:
        target, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, parameters)
        if target not in parameters and key in parameters:
            return key, None, None
        return target, None if pattern is None else by_pattern[pattern], pattern

    return locate


def convert(converter: Any, target: str, sources: Iterable[Source], skeleton: Any) -> dict[str, Tensor]:
    """What a converter makes of these tensors, by parameter. `target` is where they were located."""
    converter = copy.deepcopy(converter)  # It serves every layer, and keeps what it is given.
    for key, pattern, tensor in sources:
        converter.add_tensor(target, key, pattern, tensor)
    results = converter.convert(target, model=skeleton, config=skeleton.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}
