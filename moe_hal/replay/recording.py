"""Recording a model's routes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from moe_hal.operators.checks import check_count
from moe_hal.operators.packing import pack_routes, route_dtype
from moe_hal.replay.backward import in_backward
from moe_hal.replay.batch import Batch
from moe_hal.replay.discovery import find_sites, transformers_integration
from moe_hal.replay.sites import Site


class Recording:
    """What `record_routes` has seen.

    Attributes:
        layers: The routers' names, in the order of the second axis of `routes`.
    """

    def __init__(self, sites: list[Site], decoding: bool, sequences: int | None) -> None:
        self.layers = [site.name for site in sites]
        self._num_experts, self._top_k = max(site.num_experts for site in sites), sites[0].top_k
        self._decoding, self._sequences = decoding, sequences
        self._batches: list[Batch] = []
        self._current: Batch | None = None

    @property
    def routes(self) -> Tensor:
        """[tokens, layers, K] in `route_dtype`. Tokens go as in `input_ids.flatten()`, one batch after another."""
        for batch in self._batches:
            ends = batch.ends()
            if min(ends) != max(ends):
                fewest, most = (self.layers[ends.index(end)] for end in (min(ends), max(ends)))
                raise ValueError(
                    f"{most!r} routed {max(ends) * batch.sequences} tokens, but {fewest!r} routed "
                    f"{min(ends) * batch.sequences}, so they do not fit one tensor; record such parts singly"
                )
        if parts := [batch.routes() for batch in self._batches if batch.pieces[0]]:
            return torch.cat(parts)
        return torch.empty(0, len(self.layers), self._top_k, dtype=route_dtype(self._num_experts))

    def _seek(self, batch: Batch | None, sequences: int, start: int | None) -> Batch:
        """Sends the next routes to position `start` of `batch`, or of a new one."""
        if batch is None:
            batch = Batch(len(self.layers), sequences)
            self._batches.append(batch)
        if sequences != batch.sequences:
            raise ValueError(
                f"decoding began with {batch.sequences} sequences, but this step has {sequences}; record_routes can "
                "follow only a batch that keeps its sequences"
            )
        batch.start, batch.final_length = start, None
        self._current = batch
        return batch

    def _add(self, followed: bool, layer: int, ids: Tensor) -> None:
        if in_backward():  # Checkpointing is running the layer again.
            return
        batch = self._current
        if batch is None or not followed:
            batch = self._seek(batch, self._count_sequences(layer, ids), None)
        batch.add(layer, pack_routes(ids.reshape(-1, self._top_k), self._num_experts))

    def _count_sequences(self, layer: int, ids: Tensor) -> int:
        if not self._decoding:
            return 1
        name, shape = self.layers[layer], list(ids.shape[:-1])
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


@contextmanager
def record_routes(model: nn.Module, *, decoding: bool = False, sequences: int | None = None) -> Iterator[Recording]:
    """Records the experts that every router in `model` chooses inside the block. Compiled code runs eagerly there.

    After a transformers model's `generate`, the routes have a row for each token of the returned sequences. Each
    sequence's last row is -1, since the model never saw that token.

    Args:
        decoding: Each call carries the next positions [B, S, H] of the same sequences, and is not a new batch.
            Transformers models do not need it: their cache tells.
        sequences: B, for decoding with a model that flattens its tokens to [B·S, H] before they reach a layer.
    """
    if sequences is not None:
        check_count("sequences", sequences)
        if not decoding:
            raise ValueError("sequences is set, but only decoding uses it; pass decoding=True too")
    sites = find_sites(model)
    recording = Recording(sites, decoding, sequences)
    with ExitStack() as stack:
        # Compiled code does not notice hooks that were added after it.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        integration = transformers_integration()
        followed = integration is not None and stack.enter_context(
            integration.following_positions(model, recording.layers, recording._seek)
        )
        for layer, site in enumerate(sites):
            stack.enter_context(site.watching(partial(recording._add, followed, layer)))
        yield recording
