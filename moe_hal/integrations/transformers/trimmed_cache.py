"""A static cache that gives attention only the tokens in view. transformers' own gives its whole capacity and a mask.

One compiled program serves every length, before and after a sliding window has filled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer


class TrimmedLayer(StaticLayer):
    """Keeps every token, even those that a window has passed, so that nothing ever moves.

    Attributes:
        step: Shared by the layers that have one window. Its `end` and `span` are tensors whose first sizes say where
            the step under way stops reading and how much it reads. To the compiler, those are symbols. Between
            steps they are None.
    """

    def __init__(self, capacity: int, window: int | None, step: SimpleNamespace) -> None:
        super().__init__(capacity)
        self.window, self.is_sliding, self.step = window, window is not None, step

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        capacity, self.max_cache_len = self.max_cache_len, 0
        super().lazy_initialization(key_states, value_states)
        # Unlike zeros, these take no memory until they are written.
        self.keys, self.values = (
            each.new_empty(*each.shape[:2], capacity, each.shape[3]) for each in (key_states, value_states)
        )
        self.max_cache_len = capacity

    def update(self, key_states: Tensor, value_states: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
        span, start = self.get_mask_sizes(key_states.shape[2])
        keys, values = super().update(key_states, value_states, *rest, **options)
        return keys.narrow(2, start, span), values.narrow(2, start, span)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many tokens the next queries see, and the first of them."""
        if torch.compiler.is_compiling() and self.step.span is not None:
            span = self.step.span.shape[0]
            return span, self.step.end.shape[0] - span if self.is_sliding else 0
        held = int(self.cumulative_length)
        start = 0 if self.window is None else max(held - self.window + 1, 0)
        return held + query_length - start, start

    def __getstate__(self) -> dict[str, Any]:
        """The room that is not yet written holds whatever was in the process's memory, which a file must not get."""
        state, held = dict(vars(self)), int(self.cumulative_length)
        for name in ("keys", "values") if self.is_initialized else ():
            state[name] = torch.nn.functional.pad(state[name][:, :, :held], (0, 0, 0, self.max_cache_len - held))
        return state


def trim_layers(cache: StaticCache, capacity: int) -> None:
    """Replaces an empty cache's layers of keys and values, unless one holds more and would share a mask with them."""
    steps: dict[int | None, SimpleNamespace] = {}
    layers: list[Any] = cache.layers
    attending = {place: layer for place, layer in enumerate(layers) if isinstance(layer, StaticLayer)}
    if all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in attending.values()):
        for place, layer in attending.items():
            window = layer.max_cache_len if layer.is_sliding else None
            step = steps.setdefault(window, SimpleNamespace(span=None, end=None))
            layers[place] = TrimmedLayer(capacity, window, step)


def capacity_of(cache: StaticCache) -> int | None:
    """The most tokens that it takes, or None if all its layers drop their oldest."""
    attending = (layer for layer in cache.layers if isinstance(layer, StaticLayer))
    sizes = (layer.max_cache_len for layer in attending if not isinstance(layer, StaticSlidingWindowLayer))
    return min(sizes, default=None)


@contextmanager
def marked_lengths(inputs: dict[str, Any]) -> Iterator[None]:
    """Goes around each compiled step, and takes its forward's arguments."""
    layers = (layer for given in inputs.values() if isinstance(given, StaticCache) for layer in given.layers)
    by_window = {layer.window: layer for layer in layers if isinstance(layer, TrimmedLayer)}
    for layer in by_window.values():
        span, start = layer.get_mask_sizes(inputs["input_ids"].shape[1])
        layer.step.span, layer.step.end = _varying(torch.empty(span, 0), 0), _varying(torch.empty(start + span, 0), 0)
    masks = inputs.get("attention_mask") if by_window else None
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, Tensor):
            _varying(mask, mask.ndim - 1)
    try:
        yield
    finally:
        for layer in by_window.values():
            layer.step.span = layer.step.end = None


def _varying(tensor: Tensor, axis: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor
