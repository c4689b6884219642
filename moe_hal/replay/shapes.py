"""Checking that replayed routes line up with the tokens of a forward."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.replay.checkpointing import in_backward
from moe_hal.replay.patching import is_making_a_program, patched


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
    """Checks the model's own input against `ids`, since its routers see no token ids, and maybe no batch axis."""
    first_tokens: list[Tensor] = []

    def checking(call: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call)
        def checked(*args: Any, **kwargs: Any) -> Any:
            batch = None if is_making_a_program() else find_batch(args, kwargs)
            if batch is not None and math.prod(batch.shape[:2]) == math.prod(ids.shape[:-1]):
                check_fits(ids, batch.shape[:2])
                comparable = not (batch.is_floating_point() or torch.compiler.is_compiling() or in_backward())
                if comparable and vars(model).get("_first_tokens") is first_tokens:  # No inner block has taken over.
                    _check_same_tokens(batch.flatten(), first_tokens)
            return call(*args, **kwargs)

        return checked

    # After `model.compile()`, only the second runs outside the graph, where values can be compared.
    names = [name for name in ("forward", "_compiled_call_impl") if getattr(model, name) is not None]
    return patched(model, _first_tokens=first_tokens, **{name: checking(getattr(model, name)) for name in names})


def _check_same_tokens(tokens: Tensor, first_tokens: list[Tensor]) -> None:
    if not first_tokens:
        first_tokens.append(tokens.clone())
    elif not torch.equal(tokens, first_tokens[0].to(tokens.device)):
        raise ValueError(
            "this forward has other tokens than the first in its replay_routes block, so the routes are not theirs; "
            "open one block for each micro-batch"
        )


def find_batch(args: Sequence[object], kwargs: dict[str, object]) -> Tensor | None:
    """A model's input, which is [B, S, ...]."""
    return first_tensor(*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *kwargs.values())


def first_tensor(*values: object) -> Tensor | None:
    for value in values:
        if isinstance(value, Tensor):
            return value
    return None
