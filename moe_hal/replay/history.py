"""The routes of batches that decoding fills a few positions at a time, and may reorder, cut short or branch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Prefix(NamedTuple):
    """Sequences so far: for each, its row in the last step that they went through."""

    step: "Step"
    rows: list[int]


@dataclass(eq=False, repr=False)
class Step:
    """The routes of a run of positions.

    Attributes:
        prefix: What comes before `start`, if that was recorded. Anything that it has from there on was discarded.
        ids: For each layer, the [B, S, K] ids of its calls, which follow one another.
    """

    sequences: int
    start: int = 0
    prefix: Prefix | None = None
    ids: dict[int, list[Tensor]] = field(default_factory=dict)

    def add(self, layer: int, ids: Tensor) -> None:
        """Adds [T, K] ids, whose rows go sequence by sequence."""
        length = len(ids) // max(self.sequences, 1)
        self.ids.setdefault(layer, []).append(ids.view(self.sequences, length, ids.shape[1]))

    def as_prefix(self) -> Prefix:
        return Prefix(self, list(range(self.sequences)))

    def length(self, layer: int) -> int:
        return sum(ids.shape[1] for ids in self.ids.get(layer, ()))

    @property
    def end(self) -> int:
        return self.start + self.length(0)

    def check_complete(self, layers: list[str]) -> None:
        counts = [self.length(layer) * self.sequences for layer in range(len(layers))]
        if min(counts) != max(counts):
            fewest, most = (layers[counts.index(count)] for count in (min(counts), max(counts)))
            raise ValueError(
                f"{most!r} routed {max(counts)} tokens, but {fewest!r} routed {min(counts)}, so they do not fit one "
                "tensor; record such parts singly"
            )


@dataclass(eq=False)
class Batch:
    """`final_length` is the length of the sequences that `generate` returned, once it has."""

    sequences: Prefix
    final_length: int | None = None

    def routes(self, layers: list[str], blank: Tensor) -> Tensor:
        """[B·S, layers, K], with -1 where the model saw nothing. `blank` gives the type, the device and K."""
        seen = length = self.sequences.step.end
        if self.final_length is not None:
            # The last token was sampled but never fed back, so anything recorded there was a draft's.
            seen, length = self.final_length - 1, self.final_length
        step, rows = self.sequences
        if len(rows) < step.sequences:  # Dropping sequences from a cache does not drop their routes.
            step, rows = step.as_prefix()
        routes = blank.new_full((len(rows), length, len(layers), blank.shape[-1]), -1)
        while True:
            step.check_complete(layers)
            for layer, calls in step.ids.items():
                kept = torch.cat(calls, dim=1)[rows, : max(seen - step.start, 0)]
                routes[:, step.start : step.start + kept.shape[1], layer] = kept
            if step.prefix is None:
                return torch.flatten(routes, 0, 1)
            seen, rows, step = min(seen, step.start), [step.prefix.rows[row] for row in rows], step.prefix.step


def check_same_sequences(before: int, now: int) -> None:
    if now != before:
        raise ValueError(
            f"decoding began with {before} sequences, but this step has {now}; record_routes can follow only a batch "
            "that keeps its sequences"
        )
