"""What recording and replay need from a module that chooses experts, and the answer for our own `MoE`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor, nn

from moe_hal.layers.router import router_in
from moe_hal.replay.patching import patched

# Takes the ids that a call chose, as [..., K] with the tokens in the shape that the module saw.
Record = Callable[[Tensor], None]
# Takes a call's input [..., H], and gives the ids for it, or None to let the module choose.
Replay = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class RoutingSite(ABC):
    """A module in which experts are chosen."""

    module: nn.Module
    num_experts: int
    top_k: int

    @property
    def drops(self) -> bool:
        """Whether its ids may mark dropped routes."""
        return False

    @abstractmethod
    def recording(self, record: Record) -> AbstractContextManager[object]: ...

    @abstractmethod
    def replaying(self, replay: Replay) -> AbstractContextManager[object]: ...

    @abstractmethod
    def prepared(self, ids: Tensor) -> Tensor:
        """`ids` [..., K] as this site takes them. Slow work belongs here, since each recomputation replays anew."""


class MoESite(RoutingSite):
    """The layer is the site, and not its router, so it does not matter what wraps the router."""

    @property
    def drops(self) -> bool:
        return self.module.capacity_factor is not None

    def recording(self, record: Record) -> AbstractContextManager[object]:
        outer = vars(self.module).get("record")

        def record_for_all(ids: Tensor) -> None:
            if outer is not None:
                outer(ids)
            record(ids)

        return patched(self.module, record=record_for_all)

    def replaying(self, replay: Replay) -> AbstractContextManager[object]:
        return patched(self.module, replay=replay)

    def prepared(self, ids: Tensor) -> Tensor:
        return ids.to(router_in(self.module).weight.device)
