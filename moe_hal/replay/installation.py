"""Giving one site its routes, for a forward and for every recomputation of that forward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import get_ident

import torch
from torch import Tensor, nn

from moe_hal.replay.checkpointing import Checkpoints, in_backward, in_recomputed_function, stack_of_this_backward
from moe_hal.replay.patching import is_making_a_program
from moe_hal.replay.shapes import check_fits
from moe_hal.replay.sites import MoESite, RoutingSite


@dataclass(frozen=True)
class _InstalledRoutes:
    site: RoutingSite
    ids: Tensor | None
    checkpoints: Checkpoints
    thread: int
    recomputing: bool

    def __call__(self, x: Tensor) -> Tensor | None:
        """The ids for the site's input `x`."""
        if is_making_a_program():
            return None
        ids = self.ids
        if torch.compiler.is_compiling():
            # The graph's own checkpoints keep the routes, but it may be called inside others. Adding the operator's
            # zero keeps the call in the graph.
            ids = None if ids is None else ids + _reach_recomputation(ids)
        elif in_backward() and not self.recomputing:
            # A backward inside the block is recomputing a forward that ran before it.
            stack_of_this_backward().enter_context(installed(self.site, None, recomputing=True))
            return None
        else:
            self.reach_recomputation()
        if ids is not None:
            check_fits(ids, x.shape[:-1])
        return ids

    def reach_recomputation(self) -> None:
        """Makes the checkpoints that are running install these routes again when they recompute."""
        self.checkpoints.recompute_in(self.site.module, partial(installed, self.site, self.ids, recomputing=True))


_innermost: dict[nn.Module, _InstalledRoutes] = {}


@contextmanager
def installed(site: RoutingSite, ids: Tensor | None, *, recomputing: bool) -> Iterator[None]:
    """Makes `site` use `ids`, or with None, choose for itself."""
    module, routes = site.module, _InstalledRoutes(site, ids, Checkpoints(), get_ident(), recomputing)
    with ExitStack() as stack:
        if not isinstance(site, MoESite):
            # Another library's router is patched, and code that was compiled before might not notice.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(site.replaying(routes))
        if module in _innermost:
            stack.callback(_innermost.__setitem__, module, _innermost[module])
        else:
            stack.callback(_innermost.pop, module)
        _innermost[module] = routes
        yield


@torch.library.custom_op("moe_hal::reach_recomputation", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _reach_recomputation(x: Tensor) -> Tensor:
    installations = list(_innermost.values())
    if in_recomputed_function() and not any(each.recomputing and each.ids is not None for each in installations):
        raise RuntimeError(
            "this backward recomputes a compiled forward that ran without replay; run it after the replay_routes block"
        )
    for routes in installations:
        if routes.thread == get_ident() and (routes.recomputing or not in_backward()):
            routes.reach_recomputation()
    return x.new_zeros(())


_reach_recomputation.register_fake(lambda x: x.new_zeros(()))
