"""Recording a model's routes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from moe_hal.ops.checks import check_count
from moe_hal.ops.drop_routes import marked_dtype, pack_marked
from moe_hal.ops.pack_routes import pack_routes, route_dtype
from moe_hal.replay.checkpointing import in_backward
from moe_hal.replay.discovery import MoELayers, check_same_layers, find_layers, transformers_body
from moe_hal.replay.history import Batch, Prefix, Step, check_same_sequences
from moe_hal.replay.patching import is_making_a_program

if TYPE_CHECKING:
    from moe_hal.replay.transformers_decoding import DecodingTracker


class Recording:
    """What `record_routes` has seen.

    Attributes:
        layers: The routers' names, in the order of the second axis of `routes`.
    """

    def __init__(self, layers: MoELayers, decoding: bool | None, sequences: int | None) -> None:
        self.layers = list(layers.sites)
        self._num_experts, self._top_k, self._drops = layers.num_experts, layers.top_k, layers.drops
        self._decoding, self._sequences = decoding, sequences
        self._batches: list[Batch] = []
        self._untracked: Step | None = None  # For the calls that no transformers model accounts for.
        self._shapes: list[list[int]] = []  # Of the last two such calls of the first layer.
        dtype = marked_dtype(self._num_experts) if self._drops else route_dtype(self._num_experts)
        self._blank = torch.empty(0, len(self.layers), self._top_k, dtype=dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format version 1 did not store the blank.
        blank = torch.empty(0, len(state["layers"]), state["_top_k"], dtype=route_dtype(state["_num_experts"]))
        vars(self).update({"_blank": blank, "_untracked": None, "_drops": False} | state)

    @property
    def routes(self) -> Tensor:
        """[tokens, layers, K] in `route_dtype`. Tokens go as in `input_ids.flatten()`, one batch after another.

        A route to expert e that a capacity dropped is -2 - e.
        """
        return torch.cat([self._blank, *(batch.routes(self.layers, self._blank) for batch in self._batches)])

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """With `decoding=True`: from now on, sequence i continues what was sequence `rows[i]`, as in beam search."""
        if not self._decoding or self._untracked is None:
            raise ValueError("reorder is for decoding=True, after the first step; a transformers cache needs none")
        step, order = self._untracked, torch.as_tensor(rows)
        count = step.sequences
        if order.dtype not in (torch.int32, torch.int64) or order.ndim != 1 or ((order < 0) | (order >= count)).any():
            raise ValueError(f"rows must be a list of integers in [0, {count}), but is {rows}")
        if len(order) < count:  # The others' routes would be lost.
            check_same_sequences(count, len(order))
        batch = next(batch for batch in self._batches if batch.sequences.step is step)
        self._untracked = Step(len(order), step.end, Prefix(step, order.tolist()))
        batch.sequences = self._untracked.as_prefix()

    def _add(self, tracker: "DecodingTracker | None", layer: int, ids: Tensor) -> None:
        if is_making_a_program() or in_backward():  # In backward, checkpointing is running the layer again.
            return
        step = tracker.step if tracker else None
        if step is None:
            sequences = self._count_sequences(layer, ids)
            if self._untracked is None:
                self._untracked = Step(sequences)
                self._batches.append(Batch(self._untracked.as_prefix()))
            step = self._untracked
            check_same_sequences(step.sequences, sequences)
        if layer == 0:
            self._blank = self._blank.to(ids.device)
        pack = pack_marked if self._drops else pack_routes
        step.add(layer, pack(ids.reshape(-1, self._top_k), self._num_experts))

    def _count_sequences(self, layer: int, ids: Tensor) -> int:
        name, shape = self.layers[layer], list(ids.shape[:-1])
        if self._decoding is None and layer == 0:
            if _looks_like_decoding(self._shapes, shape):
                raise ValueError(
                    f"{name!r} got tokens of shape {shape} after {self._shapes[-1]}, as in a decoding loop; pass "
                    "decoding=True to record_routes to join them into sequences, or decoding=False for separate batches"
                )
            self._shapes = [*self._shapes[-1:], shape]
        if not self._decoding:
            return 1
        tokens = math.prod(shape)
        if self._sequences is not None:
            # [1, B·S] and [B·S] are flattened batches, but [S, B] is in another order.
            if tokens % self._sequences or math.prod(shape[:-1]) not in (1, self._sequences, tokens):
                raise ValueError(f"{name!r} got tokens of shape {shape}, which are not {self._sequences} sequences")
            return self._sequences
        if len(shape) < 2 and tokens > 1:
            raise ValueError(
                f"{name!r} got {tokens} tokens with no batch axis, so decoding=True cannot tell their sequences "
                "apart; pass sequences= to record_routes"
            )
        return math.prod(shape[:-1])


def _looks_like_decoding(earlier: list[list[int]], shape: list[int]) -> bool:
    """Whether this call adds one token to each of several sequences. With one sequence, the order is the same."""
    tokens = math.prod(shape)
    if tokens < 2 or not earlier:
        return False
    if len(earlier[-1]) == 2 and earlier[-1][0] == tokens and shape in ([tokens], [tokens, 1]):
        return True
    # With no batch axis, one shorter call may be an epoch's last batch, but not two in a row.
    prompt = math.prod(earlier[0])
    return shape in ([tokens], [1, tokens]) and earlier[1:] == [shape] and prompt > tokens and prompt % tokens == 0


@contextmanager
def record_routes(
    model: nn.Module, *, decoding: bool | None = None, sequences: int | None = None
) -> Iterator[Recording]:
    """Records the experts that every router in `model` chooses inside the block. Compiled code runs eagerly there.

    After a transformers model's `generate`, the routes have a row for each token of the returned sequences. Each
    sequence's last row is -1, since the model never saw that token.

    Args:
        decoding: Each call carries the next positions [B, S, H] of the same sequences, and is not a new batch.
            Left out, calls that look like decoding are refused. Transformers models do not need it: their cache tells.
        sequences: B, for decoding with a model that flattens its tokens to [B·S, H] before they reach a layer.
    """
    if sequences is not None:
        check_count("sequences", sequences)
        if not decoding:
            raise ValueError("sequences is set, but only decoding uses it; pass decoding=True too")
    layers = find_layers(model)
    recording = Recording(layers, decoding, sequences)
    with ExitStack() as stack:
        # Compiled code might not notice the patches, and could not run them.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        tracker = None
        if (body := transformers_body(model, layers)) is not None:
            from moe_hal.replay.transformers_decoding import DecodingTracker  # It imports transformers.

            tracker = DecodingTracker(model, body, recording._batches, stack)
        for layer, sites in enumerate(layers.sites.values()):
            for site in sites:
                stack.enter_context(site.recording(partial(recording._add, tracker, layer)))
        yield recording
    check_same_layers(model, layers)
