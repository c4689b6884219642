"""The routes of one batch of sequences, which decoding fills a few positions at a time."""

import torch
from torch import Tensor


class Batch:
    """Each layer's pieces, as the first position and the [B, S, K] ids from there.

    Attributes:
        start: Where the next pieces go. None puts each after its layer's last.
        final_length: The length of the generated sequences, once it is known.
    """

    def __init__(self, layers: int, sequences: int) -> None:
        self.sequences = sequences
        self.pieces: list[list[tuple[int, Tensor]]] = [[] for _ in range(layers)]
        self.start: int | None = None
        self.final_length: int | None = None

    def add(self, layer: int, ids: Tensor) -> None:
        """Adds [T, K] ids, whose rows go sequence by sequence."""
        pieces = self.pieces[layer]
        start = self._end(layer) if self.start is None else self.start
        # Decoding without a cache, or after a rejected draft, goes over positions again.
        while pieces and pieces[-1][0] >= start:
            pieces.pop()
        pieces.append((start, ids.view(self.sequences, len(ids) // max(self.sequences, 1), ids.shape[1])))

    def ends(self) -> list[int]:
        return [self._end(layer) for layer in range(len(self.pieces))]

    def routes(self) -> Tensor:
        """[B·S, layers, K], with -1 at the positions that the model did not see."""
        seen = length = self._end(0)
        if self.final_length is not None:
            # The last token was sampled but never fed back, so anything recorded there was a draft's.
            seen, length = self.final_length - 1, self.final_length
        first = self.pieces[0][0][1]
        routes = first.new_full((self.sequences, length, len(self.pieces), first.shape[2]), -1)
        for layer, pieces in enumerate(self.pieces):
            for start, ids in pieces:
                kept = ids[:, : max(seen - start, 0)]
                routes[:, start : start + kept.shape[1], layer] = kept
        return torch.flatten(routes, 0, 1)

    def _end(self, layer: int) -> int:
        if not self.pieces[layer]:
            return 0
        start, ids = self.pieces[layer][-1]
        return start + ids.shape[1]
