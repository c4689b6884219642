"""Lets `Trainer` read back the float experts that it saved.

It saves in the layout of the family's published checkpoints, such as a tensor for each expert, and then gives those
tensors to `load_state_dict` as they are. That skips them, and training would go on from the experts that it began with.
"""

from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from moe_hal.integrations.transformers.key_mapping import Source, convert, locator
from moe_hal.integrations.transformers.shards import calling_frame, shard_of_each_key


def trainer_is_loading() -> bool:
    return calling_frame("transformers.trainer", "_load_from_checkpoint", "_load_best_model") is not None


def convert_saved_layout(model: Any, state_dict: dict[str, Tensor]) -> None:
    """In place, as `from_pretrained` would. A weight that lies in several shards is read whole with each of them."""
    own, locate, files = model.state_dict().keys(), locator(model), shard_of_each_key()
    located = {key: locate(key) for key in sorted({*state_dict, *files} - own, key=dot_natural_key)}
    converters = {target: converter for key, (target, converter, _) in located.items() if key in state_dict}
    sources: dict[str, list[Source]] = {target: [] for target in converters if target in own}
    mapped = {file: load_file(file) for file in {files[key] for key in files.keys() & located.keys()}}
    for key, (target, _, pattern) in located.items():
        if target in sources:
            tensor = state_dict.pop(key) if key in state_dict else mapped[files[key]][key]
            sources[target].append(Source(key, pattern, tensor))
    for target, group in sources.items():
        converter = converters[target]
        state_dict |= {target: group[0].tensor} if converter is None else convert(converter, target, group, model)
