"""Telling which batch each forward of a transformers model continues, and where."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch import nn
from transformers import Cache, GenerationMixin

from moe_hal.replay.checkpointing import in_backward
from moe_hal.replay.history import Batch, Step, check_same_sequences
from moe_hal.replay.patching import is_making_a_program, patched
from moe_hal.replay.shapes import find_batch, first_tensor
from moe_hal.replay.transformers_cache import CacheTracker
from moe_hal.replay.transformers_routers import refusal

_OTHER_SEQUENCES = "this way of generating runs it on other sequences too"


class DecodingTracker:
    """Follows `body`, and the `generate` of any part of `model`, until `patches` is closed.

    Attributes:
        step: Where the routes of the running forward go.
    """

    def __init__(self, model: nn.Module, body: nn.Module, batches: list[Batch], patches: ExitStack) -> None:
        self.step: Step | None = None
        self._body, self._batches, self._caches = body, batches, CacheTracker(patches)
        self._generating = False
        self._generated: Batch | None = None
        self._caches_of_generate: set[Cache | None] = set()
        patches.enter_context(patched(body, forward=self._following_forward(body.forward)))
        for module in model.modules():
            if isinstance(module, GenerationMixin):
                patches.enter_context(patched(module, generate=self._following_generate(module)))

    def _following_forward(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def followed(*args: Any, **kwargs: Any) -> Any:
            if is_making_a_program() or in_backward():
                return forward(*args, **kwargs)
            if (inputs := find_batch(args, kwargs)) is None:
                raise refusal(self._body, "this forward has neither input_ids nor inputs_embeds")
            cache = _find_cache(*args, *kwargs.values())
            batch, step = self._begin(len(inputs), inputs.shape[1], cache)
            self.step = step
            try:
                outputs = forward(*args, **kwargs)
            finally:
                self.step = None
            self._finish(batch, step, _find_cache(*(outputs.values() if isinstance(outputs, dict) else outputs), cache))
            return outputs

        return followed

    def _begin(self, sequences: int, length: int, cache: Cache | None) -> tuple[Batch | None, Step]:
        """The batch that a forward continues, or None if it begins or branches off a new one, and its step."""
        start = 0 if cache is None else int(cache.get_seq_length())
        contents = self._caches.contents(cache) if start else None
        step = Step(sequences, start, None if contents is None else contents.sequences)
        batch = self._generated
        if batch is not None:
            if cache is None and length <= batch.sequences.step.end:  # Without a cache, each step is longer.
                raise refusal(self._body, _OTHER_SEQUENCES)
        elif contents is not None and contents.batch.sequences.step is contents.sequences.step:
            # Only the cache that wrote a batch may go back over it, and not once `generate` has returned it.
            may_rewrite = contents.owns_batch and contents.batch.final_length is None
            appends = start >= contents.sequences.step.end and sequences >= contents.sequences.step.sequences
            batch = contents.batch if may_rewrite or appends else None
        if contents is not None:
            check_same_sequences(len(contents.sequences.rows), sequences)
        if batch is not None and sequences < batch.sequences.step.sequences:  # The others' routes would be lost.
            check_same_sequences(batch.sequences.step.sequences, sequences)
        return batch, step

    def _finish(self, batch: Batch | None, step: Step, cache: Cache | None) -> None:
        if any(len(calls) > 1 for calls in step.ids.values()):
            raise refusal(self._body, "a router ran several times in one forward")
        if self._generating:
            self._caches_of_generate.add(cache)
            if len(self._caches_of_generate) > 1:
                raise refusal(self._body, _OTHER_SEQUENCES)
        if batch is None:
            self._batches.append(batch := Batch(step.as_prefix()))
        batch.sequences, batch.final_length = step.as_prefix(), None
        if cache is not None:
            self._caches.follow(cache, batch)
        if self._generating:
            self._generated = batch

    def _following_generate(self, model: Any) -> Callable[..., Any]:
        """The model's `generate`, made to fit the batch to the sequences that it returns."""
        generate = model.generate

        @wraps(generate)
        def followed(*args: Any, **kwargs: Any) -> Any:
            configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)
            beams = kwargs.get("num_beams") or next(filter(None, (getattr(c, "num_beams", 0) for c in configs)), 1)
            if beams > 1:
                raise refusal(model, "beam search returns other sequences than its cache holds; pass num_beams=1")
            self._generating = True
            try:
                result = generate(*args, **kwargs)
            finally:
                batch, self._generated, self._generating = self._generated, None, False
                self._caches_of_generate.clear()
            if batch is not None:
                length = getattr(result, "sequences", result).shape[1]
                if first_tensor(*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")) is None:
                    # A prompt that is given as embeddings alone is not returned.
                    embeds = kwargs.get("inputs_embeds")
                    length += 0 if embeds is None else embeds.shape[1]
                batch.final_length = length
            return result

        return followed


def _find_cache(*values: object) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)
