"""Gives the tensors of a folder that moe_hal saved the names that the model's published checkpoints have."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter


def published_names(config: Any) -> Callable[[str], str]:
    """Such a folder has the names that the model has inside transformers, which vLLM knows only for some models."""
    architectures = config.architectures or ()
    rules = _rules(*architectures, config.model_type)
    inner = [name.replace("ForConditionalGeneration", "Model") for name in architectures if "ForConditional" in name]
    if not _rules(*inner):
        return _undoing(rules)
    # Wrappers like LLaVA split the move of their parts between two classes. vLLM knows where the parts end up.
    text = _undoing(_rules(config.get_text_config().model_type))
    return lambda name: text(name) if ".language_model." in name else name


def _rules(*kinds: str) -> list[Any]:
    return next(filter(None, map(get_checkpoint_conversion_mapping, kinds)), [])


def _undoing(rules: list[Any]) -> Callable[[str], str]:
    undoings = [rule.reverse_transform() for rule in reversed(rules) if not isinstance(rule, PrefixChange)]

    def rename(name: str) -> str:
        for rule in undoings:
            renamed, matched = rule.rename_source_key(name)
            if matched and isinstance(rule, WeightConverter):
                raise ValueError(
                    f"cannot serve this folder: transformers rearranged {name} when it loaded the model, and vLLM "
                    "needs it as it was published; serve the published checkpoint"
                )
            name = renamed
        return name

    return rename
