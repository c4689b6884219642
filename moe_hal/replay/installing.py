"""Giving one router its routes, for a forward and for every recomputation of that forward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.replay.backward import Checkpoints, in_backward, in_recomputed_function, stack_of_this_backward
from moe_hal.replay.sites import LayerSite, Site


@dataclass(frozen=True)
class _Installed:
    site: Site
    ids: Tensor | None
    checkpoints: Checkpoints
    thread: int
    recomputing: bool

    def reach_recomputation(self) -> None:
        self.checkpoints.recompute_in(self.site.router, partial(installed, self.site, self.ids, recomputing=True))


# The innermost installation of each router that has one.
_current: dict[nn.Module, _Installed] = {}


@contextmanager
def installed(site: Site, ids: Tensor | None, *, recomputing: bool) -> Iterator[None]:
    """Makes `site` use `ids`, or with None, choose for itself."""
    router = site.router
    with ExitStack() as stack:
        if not isinstance(site, LayerSite):
            # Another library's router is patched, and code that was compiled before might not notice.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(site.replaying(ids))
        if router in _current:
            stack.callback(_current.__setitem__, router, _current[router])
        else:
            stack.enter_context(router.register_forward_pre_hook(_before_routing))
            stack.callback(_current.pop, router)
        _current[router] = _Installed(site, ids, Checkpoints(), get_ident(), recomputing)
        yield


def _before_routing(router: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if torch.compiler.is_compiling():
        # The graph's own checkpoints keep the routes, but it may be called inside others. Adding the operator's zero
        # keeps the call in the graph.
        x, *rest = arguments
        return x + _reach_recomputation(x.detach()), *rest
    if (current := _current.get(router)) is None:  # A copy of the model took the hook along.
        return None
    if in_backward() and not current.recomputing:
        # A backward inside the block is recomputing a forward that ran before it.
        stack_of_this_backward().enter_context(installed(current.site, None, recomputing=True))
    else:
        current.reach_recomputation()
    return None


@torch.library.custom_op("moe_hal::reach_recomputation", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _reach_recomputation(x: Tensor) -> Tensor:
    installations = list(_current.values())
    if in_recomputed_function() and not any(each.recomputing and each.ids is not None for each in installations):
        raise RuntimeError(
            "this backward recomputes a compiled forward that ran without replay; run it after the replay_routes block"
        )
    for current in installations:
        if current.thread == get_ident() and (current.recomputing or not in_backward()):
            current.reach_recomputation()
    return x.new_zeros(())


_reach_recomputation.register_fake(lambda x: x.new_zeros(()))
