"""Knowing which recorded sequences a transformers cache holds, as it is reordered, repeated, cropped and copied."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe_hal.replay.history import Batch, Prefix
from moe_hal.replay.patching import copy_state, patched

# What each method of a cache does to the order of its sequences.
_NEW_ROWS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "reorder_cache": lambda rows, order: rows[torch.as_tensor(order).cpu()],
    "batch_select_indices": lambda rows, kept: rows[kept.cpu() if isinstance(kept, Tensor) else kept],
    "batch_repeat_interleave": lambda rows, repeats: rows.repeat_interleave(torch.as_tensor(repeats).cpu()),
    "crop": lambda rows, _: rows,
}


@dataclass
class CacheContents:
    """A cache's sequences. It owns their batch while `batch.sequences` is this very object; a copy's is only equal."""

    batch: Batch
    sequences: Prefix
    keys: Callable[[], Tensor | None] = lambda: None
    version: object = None

    @property
    def owns_batch(self) -> bool:
        return self.batch.sequences is self.sequences

    def note_keys(self, layer: Any) -> None:
        if isinstance(keys := getattr(layer, "keys", None), Tensor):
            self.keys, self.version = weakref.ref(keys), _version(keys)

    def has_keys_of(self, layer: Any) -> bool:
        keys = getattr(layer, "keys", None)
        return keys is self.keys() and _version(keys) == self.version


class CacheTracker:
    """Watches one layer of each cache, since a cache passes every change on to all. It keeps no cache alive."""

    def __init__(self, patches: ExitStack) -> None:
        self._patches = patches
        self._contents: weakref.WeakKeyDictionary[Any, CacheContents] = weakref.WeakKeyDictionary()

    def contents(self, cache: Any) -> CacheContents | None:
        layer = _watched_layer(cache)
        contents = self._contents.get(layer)
        if contents is not None and not contents.has_keys_of(layer):
            raise ValueError(
                "the cache's tensors have changed since its last forward, so record_routes cannot tell which "
                f"sequences it holds; change it only with {', '.join(_NEW_ROWS)} or reset"
            )
        return contents

    def follow(self, cache: Any, batch: Batch) -> None:
        """Notes that `cache` now holds the sequences of `batch`."""
        self._follow(_watched_layer(cache), CacheContents(batch, batch.sequences))

    def _follow(self, layer: Any, contents: CacheContents) -> None:
        if layer not in self._contents:
            methods = {name: self._method(layer, name) for name in _NEW_ROWS if hasattr(layer, name)}
            self._patches.enter_context(patched(layer, **methods, __deepcopy__=self._deepcopy(layer)))
        self._contents[layer] = contents
        contents.note_keys(layer)

    def _method(self, layer: Any, name: str) -> Callable[..., Any]:
        reference, original = weakref.ref(layer), _unbound(layer, name, getattr(type(layer), name))

        def followed(*args: Any, **kwargs: Any) -> Any:
            layer = reference()
            contents = self._contents[layer]
            known = contents.has_keys_of(layer)
            result = original(layer, *args, **kwargs)
            if known:
                batch, (step, rows), owner = contents.batch, contents.sequences, contents.owns_batch
                rows = _NEW_ROWS[name](torch.tensor(rows), *args, *kwargs.values()).tolist()
                contents.sequences = Prefix(step, rows)
                contents.note_keys(layer)
                if owner and batch.final_length is None:  # What `generate` has returned stays as it is.
                    batch.sequences = contents.sequences
            return result

        return followed

    def _deepcopy(self, layer: Any) -> Callable[[dict[int, object]], Any]:
        reference, original = weakref.ref(layer), _unbound(layer, "__deepcopy__", copy_state)

        def followed(memo: dict[int, object]) -> Any:
            layer = reference()
            twin, contents = original(layer, memo), self._contents[layer]
            if contents.has_keys_of(layer):
                self._follow(twin, replace(contents, sequences=Prefix(*contents.sequences)))
            return twin

        return followed


def _unbound(layer: Any, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
    """What an outer recording has put in the method's place, or else `default`. Either takes the layer first."""
    outer = vars(layer).get(name)
    return default if outer is None else lambda _, *args, **kwargs: outer(*args, **kwargs)


def _watched_layer(cache: Any) -> Any:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None) or [cache]
    return next((layer for layer in layers if isinstance(getattr(layer, "keys", None), Tensor)), layers[0])


def _version(keys: object) -> object:
    """A value that changes when `keys` is written to."""
    if not isinstance(keys, Tensor):
        return None
    if not keys.is_inference():
        return keys._version
    # An inference tensor counts no changes. A few features of every token tell the sequences apart.
    return keys[:, :1, ..., :4].sum(-2, dtype=torch.float32).nan_to_num().tolist() if keys.ndim == 4 else None
