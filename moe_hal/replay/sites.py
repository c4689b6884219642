"""What recording and replay need from a router, and the answer for our own `MoE`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from moe_hal.layers.moe import MoE


@dataclass(frozen=True)
class Site(ABC):
    """A place in a model where experts are chosen."""

    name: str
    num_experts: int
    top_k: int
    router: nn.Module

    @abstractmethod
    def watching(self, report: Callable[[Tensor], None]) -> AbstractContextManager[object]:
        """Passes each call's ids to `report`, as [..., K] with the tokens in the shape that the site saw."""

    @abstractmethod
    def prepared(self, ids: Tensor) -> Tensor:
        """`ids` [T, K] as `replaying` takes them. Slow work belongs here, since each recomputation calls that."""

    @abstractmethod
    def replaying(self, ids: Tensor | None) -> AbstractContextManager[object]:
        """Makes every call use `ids` [T, K], which are in range. With None, the router chooses for itself."""


@dataclass(frozen=True)
class LayerSite(Site):
    layer: MoE

    @contextmanager
    def watching(self, report: Callable[[Tensor], None]) -> Iterator[None]:
        shape: tuple[int, ...] = ()

        def note_shape(_: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
            nonlocal shape
            shape = (arguments[0] if arguments else options["x"]).shape[:-1]

        with (
            self.layer.register_forward_pre_hook(note_shape, with_kwargs=True),
            self.layer.router.register_forward_hook(lambda _, __, out: report(out[1].ids.view(*shape, self.top_k))),
        ):
            yield

    def prepared(self, ids: Tensor) -> Tensor:
        return ids.to(self.layer.router.weight.device)

    def replaying(self, ids: Tensor | None) -> AbstractContextManager[object]:
        # An attribute and not a hook, because compiled code notices a changed attribute.
        return replaced(self.router, "replay", ids)


@contextmanager
def replaced(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Gives one module a plain attribute, or its own version of a method, for a while."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
