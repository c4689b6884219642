"""Checking that replayed routes line up with the tokens of a forward."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from torch import Tensor, nn

from moe_hal.replay.patching import patched


def check_fits(ids: Tensor, tokens: Sequence[int]) -> None:
    """`ids` is [T, K] or [B, S, K], and `tokens` is the shape that a module sees them in, which may be flattened."""
    covered, count = math.prod(ids.shape[:-1]), math.prod(tokens)
    if covered != count:
        raise ValueError(
            f"the replayed routes cover {covered} tokens, but this forward has {count}; give one row for each "
            "token, padding included, or pass mask= to say which tokens have a row"
        )
    if ids.ndim == 2:
        return
    # An axis of size 1 changes no order, wherever it stands.
    splits = [math.prod(tokens[:axis]) for axis in range(1, len(tokens))]
    splits = [sequences for sequences in splits if 1 < sequences < count]
    if splits and 1 < ids.shape[0] < count and not any(ids.shape[0] == sequences for sequences in splits):
        raise ValueError(
            f"the replayed routes, or their mask, are for a batch of shape {list(ids.shape[:-1])}, but this forward's "
            f"is {list(tokens)}; give them in the shape of the batch"
        )


def checking_batch(model: nn.Module, ids: Tensor) -> AbstractContextManager[object]:
    """Checks the model's own input against `ids` [B, S, K], since its routers may see only flattened tokens."""
    forward = model.forward

    @wraps(forward)
    def checked(*args: Any, **kwargs: Any) -> Any:
        batch = find_batch(args, kwargs)
        if batch is not None and math.prod(batch.shape[:2]) == math.prod(ids.shape[:2]):
            check_fits(ids, batch.shape[:2])
        return forward(*args, **kwargs)

    return patched(model, forward=checked)


def find_batch(args: Sequence[object], kwargs: dict[str, object]) -> Tensor | None:
    """A model's input, which is [B, S, ...]."""
    return first_tensor(*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *kwargs.values())


def first_tensor(*values: object) -> Tensor | None:
    for value in values:
        if isinstance(value, Tensor):
            return value
    return None
