"""Opens results that were pickled in format version 1. A pickle names each class by the module that it was in."""

import sys
from types import ModuleType

import torch
from torch import Tensor

from moe_hal.ops.align import Alignment
from moe_hal.ops.permute import Permuted
from moe_hal.ops.route import Routing


class RecordedBatch:
    """A batch of a `Recording`: for each layer, pieces that are a first position and the [B, S, K] ids from there."""

    sequences: int
    pieces: list[list[tuple[int, Tensor]]]
    final_length: int | None

    def routes(self, layers: list[str], blank: Tensor) -> Tensor:
        ends = {each[-1][0] + each[-1][1].shape[1] if each else 0 for each in self.pieces}
        if len(ends) > 1:
            raise ValueError("the layers routed different numbers of tokens, so they do not fit one tensor")
        # After `generate`, the last token was never fed back.
        seen, length = (max(ends),) * 2 if self.final_length is None else (self.final_length - 1, self.final_length)
        routes = torch.full((self.sequences, length, *blank.shape[1:]), -1, dtype=blank.dtype)
        for layer, pieces in enumerate(self.pieces):
            for start, ids in pieces:
                kept = ids[:, : max(seen - start, 0)]
                routes[:, start : start + kept.shape[1], layer] = kept
        return routes.flatten(0, 1)


_CLASSES: dict[str, dict[str, type]] = {
    "moe_hal.operators": {},
    "moe_hal.operators.routing": {"Routing": Routing},
    "moe_hal.operators.layout": {"Alignment": Alignment, "Permuted": Permuted},
    "moe_hal.replay.batch": {"Batch": RecordedBatch},
}


def register() -> None:
    for name, classes in _CLASSES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(classes)
