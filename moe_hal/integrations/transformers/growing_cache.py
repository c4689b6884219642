"""A cache for `generate` that appends in place. transformers' own copies all its keys and values for each token."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer

from moe_hal.integrations.transformers.attention import runs_moe_hal

_SPARE_TOKENS = 128


class _Room:
    """Memory for more tokens than are held, and the views of it that were last given out."""

    def __init__(self, keys: Tensor, values: Tensor, tokens: int) -> None:
        self.keys, self.values = (held.new_empty(*held.shape[:2], tokens, held.shape[3]) for held in (keys, values))
        self.given: tuple[Tensor, Tensor] = self.keys[:, :, :0], self.values[:, :, :0]
        self.append(keys, values)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        start = self.given[0].shape[2]
        end = start + keys.shape[2]
        self.keys[:, :, start:end], self.values[:, :, start:end] = keys, values
        self.given = self.keys[:, :, :end], self.values[:, :, :end]
        return self.given


class GrowingLayer(DynamicLayer):
    """Never writes where a tensor that it gave out could see it. After a crop, a reordering or a copy, it moves."""

    _room: _Room | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
        held: Any = (self.keys, self.values) if self.is_initialized else None
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _continues(held, key_states, value_states):
            self._room = None
            return super().update(key_states, value_states, *rest, **options)
        room, needed = self._room, held[0].shape[2] + key_states.shape[2]
        is_current = room is not None and room.given[0] is held[0] and room.given[1] is held[1]
        if room is None or not is_current or needed > room.keys.shape[2] or _is_read_only(room.keys):
            room = self._room = _Room(held[0], held[1], needed + _SPARE_TOKENS)
        self.keys, self.values = given = room.append(key_states, value_states)
        return given


def _continues(held: tuple[Tensor, Tensor] | None, keys: Tensor, values: Tensor) -> bool:
    """Whether `cat` would do no more than copy. An assignment would broadcast and cast where it refuses or widens."""
    if held is None or not held[0].ndim == held[1].ndim == keys.ndim == values.ndim == 4:
        return False
    alike = all(
        old.dtype == new.dtype and old.shape[:2] == new.shape[:2] and old.shape[3] == new.shape[3]
        for old, new in zip(held, (keys, values), strict=True)
    )
    return alike and held[0].shape[2] == held[1].shape[2] and keys.shape[2] == values.shape[2]


def _is_read_only(tensor: Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _growing(layer: Any) -> Any:
    return GrowingLayer() if type(layer) is DynamicLayer else layer  # type: ignore[no-untyped-call]


@wrapt.patch_function_wrapper(GenerationMixin, "_prepare_cache_for_generation")
def _prepare_cache(original: Callable[..., Any], model: Any, arguments: Any, options: Any) -> Any:
    named = inspect.signature(original).bind(*arguments, **options).arguments
    generation_config, model_kwargs = named["generation_config"], named["model_kwargs"]
    given = set(map(id, model_kwargs.values()))
    result = original(*arguments, **options)
    # Beam search reorders the cache on every step. One that is returned may be saved, which would take its room too.
    gains = generation_config.num_beams == 1 and not generation_config.return_dict_in_generate
    if gains and runs_moe_hal(model.config) and model.device.type == "cpu":
        for cache in model_kwargs.values():
            if type(cache) is DynamicCache and id(cache) not in given and not cache.offloading:
                cache.layers = list(map(_growing, cache.layers))
    return result
